#include <endian.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "tests/unit/check.h"
#include "worker/guest/checkpoint/piece_cache.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"

static char top[64];

static int set_up(void **state) {
    strcpy(top, "/tmp/test-archive-XXXXXX");
    return mkdtemp(top) ? chdir(top) : -1;
}

static int tear_down(void **state) {
    image_close();
    return tree_remove(AT_FDCWD, top);
}

static unsigned roll(unsigned *seed, unsigned sides) {
    return (unsigned)rand_r(seed) % sides;
}

static void write_file(const char *path, unsigned *seed) {
    /* Sizes on both sides of each at which the packer decides differently. */
    static const size_t sizes[] = {0, 0, 0, 100, 100, 100, 100, 5000, 5000, 256 * KIB - 1, 256 * KIB, MIB, MIB + 1};
    scoped_fd int fd = open(path, O_WRONLY | O_CREAT, 0400 | roll(seed, 0400));
    for (unsigned runs = 1 + roll(seed, 2); runs--;) {
        scoped_buffer struct buffer bytes = {0};
        size_t len = sizes[roll(seed, COUNT_OF(sizes))];
        for (char *byte = buffer_reserve(&bytes, len); byte < bytes.data + len; byte++)
            *byte = (char)(rand_r(seed) >> 8);
        lseek(fd, roll(seed, 4) ? 0 : 3 * (off_t)MIB, SEEK_CUR);
        assert_int_equal(io_write_all(fd, bytes.data, len), 0);
    }
}

static void grow(const char *folder, unsigned depth, unsigned *seed) {
    assert_int_equal(mkdir(folder, 0755), 0);
    for (unsigned i = roll(seed, 8); i--;) {
        scoped_text char *path = text_format("%s/%u", folder, i), *twin = text_format("%s twin", path);
        unsigned kind = roll(seed, 8);
        if (kind < 2 && depth)
            grow(path, depth - 1, seed);
        else if (kind == 2)
            assert_int_equal(symlink("../nowhere", path), 0);
        else
            write_file(path, seed);
        if (kind == 3)
            assert_int_equal(link(path, twin), 0);
    }
}

/* Appends every piece to `all`, and gives each to the unpacker, if there is one. */
static void pack(const struct archive_root *roots, struct buffer *all, struct unpacker *unpacker) {
    struct error err;
    struct packed_piece piece;
    struct piece_cache *cache = piece_cache_open();
    struct packer *packer = packer_open(roots, cache, NULL);
    for (enum packer_step step; (step = packer_next(packer, &piece, &err)) != PACKER_ENDED;) {
        if (step == PACKER_SEARCHING)
            continue;
        assert_int_equal(step, PACKER_PIECE);
        assert_in_range(piece.len, 1, GUEST_PIECE_MAX_BYTES);
        buffer_append(all, piece.bytes, piece.len);
        assert_true(!unpacker || unpacker_feed(unpacker, piece.bytes, piece.len, &err) == 0);
    }
    packer_close(packer);
    piece_cache_close(cache);
}

static void a_copy_packs_to_the_same_bytes(void **state) {
    size_t total = 0;
    for (unsigned round = 0; round < 12; round++) {
        const struct archive_root from[] = {
            {.name = "gone", .path = "missing"}, {.name = "w", .path = "from", .rewritten = round % 2}, {0}};
        const struct archive_root to[] = {{.name = "w", .path = "to", .rewritten = round % 2}, {0}};
        grow("from", 2, &(unsigned){round});
        scoped_buffer struct buffer first = {0}, second = {0};
        struct unpacker *unpacker = unpacker_open(to);
        pack(from, &first, unpacker);
        assert_true(unpacker_is_whole(unpacker));
        unpacker_close(unpacker);
        pack(to, &second, NULL);
        assert_int_equal(first.len, second.len);
        assert_memory_equal(first.data, second.data, first.len);
        total += first.len;
        assert_int_equal(tree_remove(AT_FDCWD, "from") | tree_remove(AT_FDCWD, "to"), 0);
    }
    assert_true(total > 8 * MIB);
}

/* So that what changes from now on has a later time than what is there. Linux may give a file the fine clock's. */
static void await_tick(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    while (file_clock_ns() <= file_time_ns(now))
        usleep(1000);
}

static char *roll_path(const char *folder, unsigned *seed) {
    char *path = text_copy(folder);
    for (unsigned depth = 1 + roll(seed, 3); depth--;) {
        scoped_text char *outer = path;
        path = text_format("%s/%u", outer, roll(seed, 5));
    }
    return path;
}

/* Returns whether the edit was possible. */
static bool edit(const char *folder, unsigned *seed) {
    scoped_text char *path = roll_path(folder, seed), *other = roll_path(folder, seed);
    switch (roll(seed, 6)) {
    case 0:
        return tree_remove(AT_FDCWD, path) == 0;
    case 1:
        return rename(path, other) == 0;
    case 2:
        return tree_remove(AT_FDCWD, path) == 0 && mkdir(path, 0750) == 0;
    case 3:
        return chmod(path, 0711) == 0;
    case 4:
        return tree_remove(AT_FDCWD, path) == 0 && symlink("gone", path) == 0;
    default:
        return tree_remove(AT_FDCWD, path) == 0 && (write_file(path, seed), true);
    }
}

/* Gives all the same time, since the two copies of an image are not made at once. */
static bool set_time(void *arg, int parent_fd, const char *name, const char *plain, const struct stat *info) {
    assert_int_equal(utimensat(parent_fd, name, (struct timespec[2]){{1, 0}, {1, 0}}, AT_SYMLINK_NOFOLLOW), 0);
    return true;
}

static void make_image(const char *path, unsigned seed) {
    grow(path, 2, &seed);
    scoped_fd int fd = open(path, O_PATH);
    assert_int_equal(workspace_walk(&(struct workspace){path, fd}, "", set_time, NULL), 0);
}

/* Not on an overlay, so folders move without their files changing. */
static void a_difference_turns_the_image_into_a_copy(void **state) {
    scoped_text char *from = text_format("%s/from", top), *to = text_format("%s/to", top);
    size_t edits = 0, difference_bytes = 0, whole_bytes = 0;
    for (unsigned round = 0; round < 20; round++) {
        make_image(from, round);
        make_image(to, round);
        await_tick();
        image_open(from, false);
        for (unsigned tries = 0, seed = round; tries < 12; tries++)
            edits += edit(from, &seed);
        scoped_buffer struct buffer difference = {0}, wanted = {0}, got = {0};
        const struct archive_root restored[] = {{.name = "w", .path = to, .kind = ROOT_IMAGE}, {0}};
        struct unpacker *unpacker = unpacker_open(restored);
        pack((struct archive_root[]){{.name = "w", .path = from, .kind = ROOT_IMAGE}, {0}}, &difference, unpacker);
        assert_true(unpacker_is_whole(unpacker));
        unpacker_close(unpacker);
        image_close();
        pack((struct archive_root[]){{.name = "w", .path = from}, {0}}, &wanted, NULL);
        pack((struct archive_root[]){{.name = "w", .path = to}, {0}}, &got, NULL);
        assert_int_equal(got.len, wanted.len);
        assert_memory_equal(got.data, wanted.data, wanted.len);
        difference_bytes += difference.len;
        whole_bytes += wanted.len;
        assert_int_equal(tree_remove(AT_FDCWD, from) | tree_remove(AT_FDCWD, to), 0);
    }
    assert_true(edits > 20);
    assert_true(difference_bytes < whole_bytes * 3 / 4);
}

static int feed(struct unpacker *unpacker, enum record_kind kind, uint64_t number, const char *text, size_t len) {
    scoped_buffer struct buffer piece = {0};
    struct record_head head = {htobe16(kind), htobe16(0700), htobe32((uint32_t)len), htobe64(number)};
    buffer_append(&piece, &head, sizeof head);
    buffer_append(&piece, text, len);
    return unpacker_feed(unpacker, piece.data, piece.len, &(struct error){0});
}

#define TEXT(literal) literal, sizeof(literal) - 1

static void no_record_reaches_outside_its_root(void **state) {
    static const struct {
        enum record_kind kind;
        const char *text;
        size_t len;
    } refused[] = {{RECORD_FOLDER, TEXT("..")},
                   {RECORD_FOLDER, TEXT("up")},
                   {RECORD_FILE, TEXT("../new")},
                   {RECORD_FILE, TEXT("up/new")},
                   {RECORD_FILE, TEXT("")},
                   {RECORD_HARD_LINK, TEXT("h\0../outside")},
                   {RECORD_HARD_LINK, TEXT("h\0up/outside")},
                   {RECORD_DATA, TEXT("no file is open")},
                   {RECORD_ROOT, TEXT("w")},
                   {RECORD_OWNER, TEXT("")},
                   {RECORD_KEPT, TEXT("a")}};
    const struct archive_root roots[] = {{.name = "w", .path = "root"}, {0}};
    write_file("outside", &(unsigned){1});
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        struct unpacker *unpacker = unpacker_open(roots);
        assert_int_equal(feed(unpacker, RECORD_ROOT, 2, TEXT("w")), -1);
        assert_int_equal(feed(unpacker, RECORD_ROOT, 1, TEXT("w")), 0);
        assert_int_equal(feed(unpacker, RECORD_SYMLINK, 0, TEXT("up\0..")), 0);
        assert_false(unpacker_is_whole(unpacker));
        assert_int_equal(feed(unpacker, refused[i].kind, 1, refused[i].text, refused[i].len), -1);
        unpacker_close(unpacker);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_copy_packs_to_the_same_bytes, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_difference_turns_the_image_into_a_copy, set_up, tear_down),
        cmocka_unit_test_setup_teardown(no_record_reaches_outside_its_root, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
