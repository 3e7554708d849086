/* The worker's side on a real directory store, with the test in the guest's place. */
#include <ftw.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "tests/unit/check.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/manifest.h"

#define LARGE (100 * KIB)

static struct world {
    uv_loop_t loop;
    char folder[64];
    struct settings settings;
    struct store *store;
    struct checkpoints *all;
    frame_fn *listener;
    void *listener_arg;
    json_t *sent, *lost;
    bool ended;
    struct error err;
    char uri[CHECKPOINT_URI_MAX_BYTES + 1];
    size_t files;
} world;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
int __wrap_link_send(struct link *link, json_t *frame, struct error *err);
void __wrap_link_listen(struct link *link, frame_fn *listener, void *arg);

int __wrap_link_send(struct link *link, json_t *frame, struct error *err) {
    return json_object_set(world.sent, value_get_text(frame, "type"), frame);
}

void __wrap_link_listen(struct link *link, frame_fn *listener, void *arg) {
    world.listener = listener;
    world.listener_arg = arg;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static int set_up(void **state) {
    world = (struct world){.folder = "/tmp/test-checkpoint-XXXXXX", .sent = json_object()};
    world.settings = (struct settings){.store = mkdtemp(world.folder), .checkpoint_ttl_ms = 3600000};
    uv_loop_init(&world.loop);
    world.store = store_open(&world.loop, &world.settings, &world.err);
    world.all = checkpoints_open(&world.loop, &world.settings, world.store);
    return 0;
}

static int remove_one(const char *path, const struct stat *info, int kind, struct FTW *place) {
    return remove(path);
}

static int tear_down(void **state) {
    checkpoints_close(world.all);
    store_close(world.store);
    uv_run(&world.loop, UV_RUN_DEFAULT);
    json_decref(world.sent);
    json_decref(world.lost);
    return uv_loop_close(&world.loop) | nftw(world.folder, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static int count_one(const char *path, const struct stat *info, int kind, struct FTW *place) {
    world.files += kind == FTW_F;
    return 0;
}

static size_t stored(void) {
    uv_run(&world.loop, UV_RUN_DEFAULT);
    world.files = 0;
    nftw(world.folder, count_one, 8, FTW_PHYS);
    return world.files;
}

static void on_done(void *arg, const struct transfer_outcome *outcome, const struct error *err) {
    assert_false(world.ended);
    world.ended = true;
    world.err = err ? *err : (struct error){0};
    (void)snprintf(world.uri, sizeof world.uri, "%s", outcome ? outcome->uri : "");
    world.lost = outcome ? json_incref(outcome->lost) : NULL;
}

static void await(const char *type) {
    for (; !world.ended && !(type && value_get(world.sent, type)); usleep(200))
        uv_run(&world.loop, UV_RUN_NOWAIT);
}

static struct transfer *start(bool saving, const char *base, bool shared) {
    struct transfer_order order = {.namespace = "n", .base = base, .shared = shared, .disk_mb = 4, .memory_mb = 1};
    world.ended = false;
    json_object_clear(world.sent);
    struct transfer *transfer = (saving ? checkpoint_save : checkpoint_restore)(world.all, &order, on_done, NULL);
    await(saving ? "save" : "restore");
    return transfer;
}

static void say(json_t *frame) {
    const json_t *order = value_get(world.sent, value_get(world.sent, "save") ? "save" : "restore");
    json_object_set(frame, "transfer", value_get(order, "transfer"));
    if (world.listener)
        world.listener(world.listener_arg, frame);
    json_decref(frame);
}

/* With no length, only its key. */
static void say_piece(int name, size_t len) {
    char key[GUEST_KEY_BYTES] = "";
    memcpy(key, &name, sizeof name);
    scoped_text char *data = memory_zeroed(len + 1);
    say(value_pack("{sssoso*}", "type", "piece", "key", value_binary(key, sizeof key), "data",
                   len ? value_binary(data, len) : NULL));
}

/* A capital is a piece that the base has. */
static char *save(const char *base, const char *pieces, bool shared) {
    start(true, base, shared);
    for (; *pieces; pieces++)
        say_piece(*pieces | ' ', *pieces & ' ' ? LARGE : 0);
    say(value_pack("{ss}", "type", "saved"));
    await(NULL);
    assert_string_equal(world.err.message, "");
    return text_copy(world.uri);
}

static void late_retiring_spares_a_piece_that_came_back(void **state) {
    scoped_text char *first = save(NULL, "ab", false), *second = save(first, "A", false);
    scoped_text char *third = save(second, "Ab", false), *same = save(third, "AB", false);
    assert_string_equal(same, third);
    assert_int_equal(stored(), 6);
    checkpoint_retire(world.all, "n", first, second);
    checkpoint_retire(world.all, "n", second, third);
    assert_int_equal(stored(), 3);
}

static void a_missing_successor_costs_no_piece(void **state) {
    scoped_text char *first = save(NULL, "a", false), *second = save(first, "Ab", false);
    scoped_text char *third = save(second, "ABc", false);
    checkpoint_retire(world.all, "n", second, third);
    assert_int_equal(stored(), 5);
    checkpoint_retire(world.all, "n", first, second);
    assert_int_equal(stored(), 4);
}

static void what_a_fork_shares_is_never_retired(void **state) {
    scoped_text char *own = save(NULL, "a", false), *shared = save(own, "A", true), *child = save(shared, "Ab", false);
    checkpoint_retire(world.all, "n", own, shared);
    checkpoint_retire(world.all, "n", shared, child);
    checkpoint_retire(world.all, "n", child, NULL);
    assert_int_equal(stored(), 2);
}

static void say_keys(const char *names, size_t missing_len) {
    scoped_buffer struct buffer keys = {0};
    for (; *names; names++)
        buffer_append(&keys, (char[GUEST_KEY_BYTES]){*names}, GUEST_KEY_BYTES);
    say(value_pack("{ssso}", "type", "pieces", "keys", value_binary(keys.data, keys.len - missing_len)));
}

static void small_pieces_that_last_make_room_for_one_that_changes(void **state) {
    start(true, NULL, false);
    for (int name = 'a'; name <= 'c'; name++)
        say_piece(name, 20 * KIB);
    say(value_pack("{ss}", "type", "saved"));
    await(NULL);
    assert_int_equal(stored(), 1);
    for (size_t round = 0; round < 3; round++) {
        scoped_text char *base = text_copy(world.uri);
        start(true, base, false);
        say_keys("abc", 0);
        say_piece('x' + (int)round, 32 * KIB);
        say(value_pack("{ss}", "type", "saved"));
        await(NULL);
        assert_int_equal(stored(), 4 + round); /* Two of the three once, and then only manifests. */
    }
}

static void assert_refused(const char *words) {
    assert_true(world.ended && world.err.kind == ERROR_INVALID && strstr(world.err.message, words));
    assert_int_equal(stored(), 0);
}

static void a_guest_that_breaks_a_limit_leaves_nothing(void **state) {
    start(true, NULL, false);
    say_piece(1, LARGE);
    say_piece(2, 0);
    assert_refused("protocol");
    start(true, NULL, false);
    say_piece(1, GUEST_PIECE_MAX_BYTES + 1);
    assert_refused("protocol");
    start(true, NULL, false);
    say(value_pack("{ssss}", "type", "piece", "key", "short"));
    assert_refused("protocol");
    start(true, NULL, false);
    say_piece('a', LARGE);
    say_keys("aba", 0);
    assert_refused("protocol");
    start(true, NULL, false);
    say_piece('a', LARGE);
    say_keys("aa", 1);
    assert_refused("protocol");
    start(true, NULL, false);
    for (int name = 0; name < 6; name++) /* Past its credit. */
        say_piece(name, MIB);
    assert_refused("protocol");
    start(true, NULL, false);
    for (int i = 0; i < 10; i++)
        say_piece(1, i ? 0 : MIB);
    assert_refused("over the limit of 9 MB");
    start(true, NULL, false);
    for (int i = 0; i <= MANIFEST_MAX_PIECES; i++)
        say_piece(1, 1);
    assert_refused("30000 pieces");
}

static void an_abandoned_save_leaves_the_base_alone(void **state) {
    scoped_text char *base = save(NULL, "a", false);
    struct transfer *transfer = start(true, base, false);
    say_piece('a', 0);
    say_piece('b', LARGE);
    transfer_abandon(transfer);
    assert_int_equal(stored(), 2);
    assert_true(!world.ended && value_get(world.sent, "abandon"));
}

static void lost_names_are_bounded(void **state) {
    scoped_text char *uri = save(NULL, "a", false);
    start(false, uri, false);
    await("load");
    json_t *names = value_pack("[io]", 1, value_binary("x", 1));
    for (int i = 0; i < 5000; i++)
        json_array_append_new(names, json_string("\1\2\3"));
    say(value_pack("{ssso}", "type", "restored", "lost", names));
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, world.lost, &text);
    assert_in_range(text.len, CHECKPOINT_LOST_MAX_BYTES / 2, CHECKPOINT_LOST_MAX_BYTES);
    scoped_text char *tail = text_format("\"... and %zu more\"]", 5003 - json_array_size(world.lost));
    assert_non_null(strstr(text.data, tail));
}

static void a_later_version_is_not_taken_for_damage(void **state) {
    for (int version = 0; version <= 3; version += 3) {
        scoped_json json_t *map = value_pack("{sssi}", "format", "sandfleet checkpoint", "version", version);
        scoped_buffer struct buffer bytes = {0};
        codec_encode(ENCODING_MSGPACK, map, &bytes);
        assert_null(manifest_decode(bytes.data, bytes.len, &world.err));
        assert_int_equal(world.err.kind, version ? ERROR_TRANSIENT : ERROR_GONE);
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(late_retiring_spares_a_piece_that_came_back), TEST(a_missing_successor_costs_no_piece),
        TEST(what_a_fork_shares_is_never_retired),         TEST(a_guest_that_breaks_a_limit_leaves_nothing),
        TEST(an_abandoned_save_leaves_the_base_alone),     TEST(lost_names_are_bounded),
        TEST(a_later_version_is_not_taken_for_damage),     TEST(small_pieces_that_last_make_room_for_one_that_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
