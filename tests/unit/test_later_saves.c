/* A save that uses what the last one remembered must give the pieces of a save that remembers nothing, whatever was
 * done in between. The test has mounts of its own, in a namespace. Its argument is the first seed, and then how many.
 */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <time.h>

#include "common/base/memory.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"
#include "worker/guest/checkpoint/piece_cache.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"

#define ROUNDS 100
#define FOLDERS 3
#define FILES 10
#define LARGE_BYTES (3 * MIB)

static uint64_t first_seed = 1, seed_count = 1;
static bool has_user_namespace;

static struct world {
    char top[64];
    char *mount, *root;
    struct archive_root roots[2];
    struct piece_cache *cache;
    json_t *stored; /* The worker's pieces, by key. */
    struct dice dice;
    pid_t mapper; /* A process that has a file mapped, or 0. */
    int orders, answers;
    bool lacks_watches;
} world;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
int __real_inotify_add_watch(int fd, const char *path, uint32_t mask);
int __wrap_inotify_add_watch(int fd, const char *path, uint32_t mask);

int __wrap_inotify_add_watch(int fd, const char *path, uint32_t mask) {
    return world.lacks_watches ? (errno = ENOSPC, -1) : __real_inotify_add_watch(fd, path, mask);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static size_t roll(size_t sides) {
    return dice_below(&world.dice, sides);
}

/* So that what changes from now on has a later time than what is there. Linux may give a file the fine clock's. */
static void await_tick(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    while (file_clock_ns() <= file_time_ns(now))
        usleep(500);
}

/* In the root, or now and then beside it on its mount. */
static char *roll_folder(void) {
    char *path = roll(12) ? text_copy(world.root) : text_format("%s/beside", world.mount);
    for (size_t depth = roll(3); depth--;) {
        scoped_text char *outer = path;
        path = text_format("%s/d%zu", outer, roll(FOLDERS));
    }
    return path;
}

/* The names sort before, between and after those of the folders. */
static char *file_in(const char *folder, size_t number) {
    return text_format("%s/%s%zu", folder, (const char *[]){"a", "d1.", "z"}[number % 3], number);
}

static char *roll_file(void) {
    scoped_text char *folder = roll_folder();
    return file_in(folder, roll(FILES + 2));
}

static void write_at(const char *path, int flags, size_t len) {
    scoped_fd int fd = open(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK | flags, 0644);
    scoped_text char *bytes = memory_zeroed(len + sizeof(uint64_t));
    dice_fill(&world.dice, bytes, sizeof(uint64_t));
    if (fd >= 0 && pwrite(fd, bytes, len, 0) < 0)
        assert_int_equal(errno, ESPIPE);
}

static void grow(const char *folder, unsigned depth) {
    mkdir(folder, 0755);
    for (size_t i = 0; i < FILES; i++) {
        scoped_text char *path = file_in(folder, i);
        write_at(path, O_CREAT, roll(30) ? 1 + roll(60 * KIB) : 300 * KIB);
    }
    for (size_t i = 0; depth && i < FOLDERS; i++) {
        scoped_text char *path = text_format("%s/d%zu", folder, i);
        grow(path, depth - 1);
    }
}

/* NULL unless it is a file with something in it. */
static volatile char *map(const char *path, int access, bool stays_open) {
    struct stat info;
    scoped_fd int fd = open(path, access | O_NOFOLLOW | O_NONBLOCK);
    void *bytes =
        fd < 0 || fstat(fd, &info) < 0 || !info.st_size ? MAP_FAILED : mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0);
    if (stays_open)
        take_fd(&fd);
    return bytes == MAP_FAILED ? NULL : bytes;
}

/* The read maps the page, so that in a tmpfs the write sets no time. Between writes the mapping seems read-only. */
static void write_mapped(volatile char *bytes) {
    if (!bytes || mprotect((void *)bytes, 1, PROT_READ | PROT_WRITE) < 0)
        return;
    bytes[0] = (char)(bytes[0] + 1);
    mprotect((void *)bytes, 1, PROT_READ);
}

static void map_briefly(const char *path) {
    volatile char *bytes = map(path, O_RDWR, false);
    write_mapped(bytes);
    if (bytes)
        munmap((void *)bytes, 1);
}

static void stop_mapper(void) {
    if (!world.mapper)
        return;
    kill(world.mapper, SIGKILL);
    waitpid(world.mapper, NULL, 0);
    close(world.orders);
    close(world.answers);
    world.mapper = 0;
}

/* It dies if its file has been cut short. */
static void order_write(void) {
    char byte = 0;
    if (world.mapper && (write(world.orders, &byte, 1) != 1 || read(world.answers, &byte, 1) != 1))
        stop_mapper();
}

static void start_mapper(const char *path, int access, bool stays_open) {
    int orders[2], answers[2];
    stop_mapper();
    assert_int_equal(pipe(orders) | pipe(answers), 0);
    if (!(world.mapper = fork())) {
        (void)signal(SIGBUS, SIG_DFL);
        close(orders[1]);
        volatile char *bytes = map(path, access, stays_open);
        for (char byte; read(orders[0], &byte, 1) == 1;) {
            write_mapped(bytes);
            if (write(answers[1], &byte, 1) != 1)
                break;
        }
        _exit(0);
    }
    close(orders[0]);
    close(answers[1]);
    world.orders = orders[1];
    world.answers = answers[0];
    order_write();
}

static void overwrite_with_same_time(const char *path) {
    struct stat info;
    if (lstat(path, &info) < 0)
        return;
    write_at(path, 0, 1);
    utimensat(AT_FDCWD, path, (struct timespec[2]){info.st_atim, info.st_mtim}, AT_SYMLINK_NOFOLLOW);
}

/* No event names the file by the name that it keeps. */
static void write_through_brief_link(const char *path, const char *other) {
    scoped_text char *brief = text_format("%s brief", other), *moved = text_format("%s moved", other);
    if (link(path, brief) < 0)
        return;
    write_at(brief, 0, 8);
    if (roll(2))
        assert_int_equal(rename(brief, moved), 0);
    unlink(brief);
    unlink(moved);
}

static void overflow_events(void) {
    scoped_fd int limit = open("/proc/sys/fs/inotify/max_queued_events", O_RDONLY);
    scoped_text char *one = text_format("%s/one", world.root), *other = text_format("%s/other", world.root);
    scoped_fd int first = open(one, O_WRONLY | O_CREAT, 0600), second = open(other, O_WRONLY | O_CREAT, 0600);
    char text[32];
    for (long left = strtol(io_read_text(limit, text, sizeof text), NULL, 10); left >= 0; left--)
        assert_int_equal(pwrite(left % 2 ? first : second, "x", 1, 0), 1);
}

/* Any of these may fail, as when the file is not there. */
static void edit_file(void) {
    scoped_text char *path = roll_file(), *other = roll_file();
    switch (roll(17)) {
    case 0:
        unlink(path);
        break;
    case 1:
        (void)rename(path, other);
        break;
    case 2:
        renameat2(AT_FDCWD, path, AT_FDCWD, other, RENAME_EXCHANGE);
        break;
    case 3:
        chmod(path, 0600 | (mode_t)roll(0100));
        break;
    case 4:
        lsetxattr(path, "user.note", &(char){(char)('a' + roll(26))}, 1, 0);
        break;
    case 5:
        (void)!truncate(path, (off_t)roll(400 * KIB));
        break;
    case 6:
        overwrite_with_same_time(path);
        break;
    case 7:
        map_briefly(path);
        break;
    case 8:
        start_mapper(path, O_RDWR, roll(2));
        break;
    case 9:
        order_write();
        stop_mapper();
        break;
    case 10:
        (void)!(roll(2) ? symlink("nowhere", path) : mkfifo(path, 0600));
        break;
    case 11:
        (void)!link(path, other);
        break;
    case 12:
        write_through_brief_link(path, other);
        break;
    case 13:
        (void)!lchown(path, has_user_namespace ? 0 : (uid_t)roll(3), 0);
        break;
    default:
        write_at(path, O_CREAT | (roll(2) ? O_TRUNC : 0), roll(8) ? roll(60 * KIB) : MIB + 1);
    }
}

static void edit_folder(void) {
    scoped_text char *outer = roll_folder(), *other_outer = roll_folder();
    scoped_text char *path = text_format("%s/d%zu", outer, roll(FOLDERS));
    scoped_text char *other = text_format("%s/d%zu", other_outer, roll(FOLDERS + 1));
    switch (roll(5)) {
    case 0:
        tree_remove(AT_FDCWD, path);
        break;
    case 1:
        (void)rename(path, other);
        break;
    case 2:
        chmod(outer, 0700 | (mode_t)roll(0100));
        break;
    default:
        grow(path, 0);
    }
}

static void edit(void) {
    (roll(12) ? edit_file : edit_folder)();
}

/* Returns the keys in order. Without a cache it remembers nothing. `meanwhile` runs after each piece, and may end the
 * save by returning false. */
static struct buffer pack(struct piece_cache *cache, bool (*meanwhile)(void), size_t *read_bytes) {
    struct piece_cache *fresh = cache ? NULL : piece_cache_open();
    struct packer *packer = packer_open(world.roots, cache ? cache : fresh, cache ? world.stored : NULL);
    struct buffer keys = {0};
    struct packed_piece piece;
    struct error err;
    for (enum packer_step step; (step = packer_next(packer, &piece, &err)) != PACKER_ENDED;) {
        if (step == PACKER_FAILED && !meanwhile)
            fail_msg("%s", err.message);
        if (step == PACKER_PIECE) {
            buffer_append(&keys, piece.key, GUEST_KEY_BYTES);
            *read_bytes += piece.len;
            if (cache && piece.bytes)
                json_object_setn_new_nocheck(world.stored, piece.key, GUEST_KEY_BYTES,
                                             json_stringn_nocheck(piece.bytes, piece.len));
        }
        if (step == PACKER_FAILED || (meanwhile && !meanwhile())) {
            keys.len = 0;
            break;
        }
    }
    packer_close(packer);
    if (fresh)
        piece_cache_close(fresh);
    return keys;
}

/* Returns how many bytes it read. */
static size_t save_and_check(void) {
    size_t read_bytes = 0;
    scoped_buffer struct buffer got = pack(world.cache, NULL, &read_bytes), wanted = pack(NULL, NULL, &(size_t){0});
    assert_int_equal(got.len, wanted.len);
    assert_memory_equal(got.data, wanted.data, wanted.len);
    return read_bytes;
}

static bool edit_sometimes(void) {
    if (!roll(6))
        edit();
    return true;
}

static bool abandon_sometimes(void) {
    return roll(10);
}

/* What it holds is not defined, but it must be an archive. */
static void save_during_edits(void) {
    scoped_buffer struct buffer keys = pack(world.cache, edit_sometimes, &(size_t){0});
    if (world.roots[0].kind != ROOT_PLAIN)
        return;
    const struct archive_root copy[] = {{.name = "w", .path = "copy"}, {0}};
    struct unpacker *unpacker = unpacker_open(copy);
    struct error err;
    for (size_t at = 0; at < keys.len; at += GUEST_KEY_BYTES) {
        const json_t *bytes = must(json_object_getn(world.stored, keys.data + at, GUEST_KEY_BYTES));
        if (unpacker_feed(unpacker, json_string_value(bytes), json_string_length(bytes), &err) < 0)
            fail_msg("%s", err.message);
    }
    assert_true(unpacker_is_whole(unpacker));
    unpacker_close(unpacker);
    tree_remove(AT_FDCWD, "copy");
}

static void play_round(void) {
    if (!roll(ROUNDS / 2))
        overflow_events();
    for (size_t edits = roll(3); edits--;)
        edit();
    if (!roll(3))
        order_write();
    if (roll(4))
        await_tick();
    size_t fate = roll(25);
    if (fate == 0) {
        scoped_buffer struct buffer unused = pack(world.cache, abandon_sometimes, &(size_t){0});
    } else if (fate < 3) {
        save_during_edits();
    } else {
        if (fate == 3) /* As when the store did not take it, or has let it expire. */
            json_object_clear(world.stored);
        save_and_check();
    }
}

enum place { IN_MEMORY, IMAGE_ON_OVERLAY, WITHOUT_TRACKER };

static void mount_overlay(void) {
    assert_int_equal(rename("mount", "lower") | mkdir("mount", 0755), 0);
    await_tick();
    assert_int_equal(mkdir("upper", 0755) | mkdir("work", 0755), 0);
    scoped_text char *options = text_format("lowerdir=lower,upperdir=upper,workdir=work,%s",
                                            has_user_namespace ? "userxattr" : "redirect_dir=off");
    assert_int_equal(mount("overlay", world.mount, "overlay", 0, options), 0);
    await_tick();
    image_open(world.mount, true);
    world.roots[0] = (struct archive_root){.name = "w", .path = world.mount, .kind = ROOT_IMAGE};
}

static void open_world(enum place place, uint64_t seed) {
    world = (struct world){.top = "/tmp/test-saves-XXXXXX", .stored = json_object(), .dice = {seed}};
    assert_non_null(mkdtemp(world.top));
    if (place == IMAGE_ON_OVERLAY)
        assert_int_equal(mount("tmpfs", world.top, "tmpfs", 0, "size=256m"), 0);
    assert_int_equal(chdir(world.top) | mkdir("mount", 0755), 0);
    world.mount = text_format("%s/mount", world.top);
    world.root = text_format("%s/root", world.mount);
    if (place != IMAGE_ON_OVERLAY)
        assert_int_equal(mount("tmpfs", world.mount, "tmpfs", 0, "size=256m"), 0);
    grow(world.root, 2);
    grow("mount/beside", 0);
    if (place == WITHOUT_TRACKER) /* It has no watch for what is too deep. */
        for (scoped_buffer struct buffer path = {0}; path.len < 2 * (WORKSPACE_MAX_DEPTH + 9);) {
            buffer_printf(&path, path.len ? "/d" : "mount/deep");
            assert_int_equal(mkdir(path.data, 0755), 0);
        }
    world.roots[0] = (struct archive_root){.name = "w", .path = world.root};
    if (place == IMAGE_ON_OVERLAY)
        mount_overlay();
    scoped_text char *large = text_format("%s/large", world.root);
    write_at(large, O_CREAT, LARGE_BYTES);
    world.cache = piece_cache_open();
}

static void close_world(void) {
    stop_mapper();
    piece_cache_close(world.cache);
    image_close();
    assert_int_equal(chdir("/") | umount2(world.mount, MNT_DETACH), 0);
    umount2(world.top, MNT_DETACH);
    assert_int_equal(tree_remove(AT_FDCWD, world.top), 0);
    json_decref(world.stored);
    free(world.mount);
    free(world.root);
}

static void play(enum place place, int rounds) {
    for (uint64_t seed = first_seed; seed < first_seed + seed_count; seed++) {
        print_message("seed %ju\n", (uintmax_t)seed);
        open_world(place, seed);
        for (int round = 0; round < rounds; round++)
            play_round();
        close_world();
    }
}

static void no_change_in_memory_is_missed(void **state) {
    play(IN_MEMORY, ROUNDS);
}

static void no_change_to_an_image_is_missed(void **state) {
    play(IMAGE_ON_OVERLAY, ROUNDS);
}

static void no_change_is_missed_where_not_all_can_be_watched(void **state) {
    play(WITHOUT_TRACKER, ROUNDS / 5);
}

/* Whether a save opens the folder. */
static bool save_looks_in(const char *folder) {
    scoped_fd int events = inotify_init1(IN_NONBLOCK);
    assert_true(inotify_add_watch(events, folder, IN_OPEN) >= 0);
    await_tick();
    size_t read_bytes = 0;
    scoped_buffer struct buffer keys = pack(world.cache, NULL, &read_bytes);
    char event[4 * KIB];
    return read(events, event, sizeof event) > 0;
}

static void settle(void) {
    for (int saves = 0; saves < 4; saves++) {
        await_tick();
        save_and_check();
    }
}

static void no_change_is_missed_once_the_watches_run_out(void **state) {
    open_world(IN_MEMORY, first_seed);
    settle();
    world.lacks_watches = true;
    grow("mount/root/new", 0);
    settle();
    map_briefly("mount/root/new/a0");
    map_briefly("mount/root/large");
    save_and_check();
    close_world();
}

static void save_after(void (*change)(const char *path), const char *path) {
    settle();
    change(path);
    await_tick();
    save_and_check();
}

static void overwrite(const char *path) {
    write_at(path, 0, 8);
}

static void map_and_keep(const char *path) {
    start_mapper(path, O_RDWR, true);
}

static void map_after_overflow(const char *path) {
    overflow_events();
    map_briefly(path);
}

static void write_through_removed_link(const char *path) {
    assert_int_equal(link(path, "mount/beside/brief"), 0);
    overwrite("mount/beside/brief");
    assert_int_equal(rename("mount/beside/brief", "mount/beside/moved") | unlink("mount/beside/moved"), 0);
}

static void write_and_remove(const char *path) {
    overwrite(path);
    assert_int_equal(unlink(path), 0);
}

/* Among random edits, one that needs a walk would often hide these. */
static void each_change_that_events_do_not_name_is_found(void **state) {
    for (enum place place = IN_MEMORY; place <= IMAGE_ON_OVERLAY; place++) {
        open_world(place, first_seed);
        grow("mount/root/new", 1);
        save_after(overwrite, "mount/root/d2/d2/a0"); /* On the overlay, that folder has no watch. */
        save_after(map_and_keep, "mount/root/d2/d2/a3");
        stop_mapper();
        save_after(map_after_overflow, "mount/root/new/d0/a0");
        save_after(write_through_removed_link, "mount/root/new/d1/a0");
        assert_int_equal(link("mount/root/new/d2/a0", "mount/beside/second"), 0);
        save_after(write_and_remove, "mount/beside/second");
        close_world();
    }
}

static void a_save_looks_only_at_what_has_changed(void **state) {
    for (enum place place = IN_MEMORY; place <= IMAGE_ON_OVERLAY; place++) {
        open_world(place, 1);
        grow("mount/root/d1/new", 1);
        start_mapper("mount/root/large", O_RDONLY, false);
        settle();
        assert_int_equal(save_and_check(), 0);
        assert_false(save_looks_in(world.root));
        start_mapper("mount/root/z2", O_RDWR, true);
        settle();
        write_at("mount/root/staged", O_CREAT, 100);
        assert_int_equal(rename("mount/root/staged", "mount/root/z"), 0);
        assert_false(save_looks_in("mount/root/d1/new/d1"));
        settle();

        assert_int_equal(mkdir("mount/root/zz", 0755), 0);
        await_tick();
        assert_in_range(save_and_check(), 1, MIB); /* It walks, but reads little. */
        map_briefly("mount/root/large");
        await_tick();
        assert_in_range(save_and_check(), LARGE_BYTES, LARGE_BYTES + MIB);
        close_world();
    }
}

static int write_own(const char *name, const char *text) {
    scoped_text char *path = text_format("/proc/self/%s", name);
    scoped_fd int fd = open(path, O_WRONLY);
    return io_write_all(fd, text, strlen(text));
}

static int enter_namespace(void **state) {
    scoped_text char *users = text_format("0 %u 1", geteuid()), *groups = text_format("0 %u 1", getegid());
    has_user_namespace = unshare(CLONE_NEWNS) < 0;
    if (has_user_namespace && (unshare(CLONE_NEWUSER | CLONE_NEWNS) < 0 || write_own("setgroups", "deny") < 0 ||
                               write_own("uid_map", users) < 0 || write_own("gid_map", groups) < 0))
        return -1;
    (void)signal(SIGPIPE, SIG_IGN);
    return mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL);
}

int main(int argc, char **argv) {
    if (argc == 3) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = strtoull(argv[2], NULL, 10);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_change_in_memory_is_missed),
        cmocka_unit_test(no_change_to_an_image_is_missed),
        cmocka_unit_test(no_change_is_missed_where_not_all_can_be_watched),
        cmocka_unit_test(no_change_is_missed_once_the_watches_run_out),
        cmocka_unit_test(each_change_that_events_do_not_name_is_found),
        cmocka_unit_test(a_save_looks_only_at_what_has_changed),
    };
    return cmocka_run_group_tests(tests, enter_namespace, NULL);
}
