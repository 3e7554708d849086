#include <endian.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "tests/unit/check.h"
#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/files/workspace.h"
#include "worker/guest/io.h"

static char top[64];

static int set_up(void **state) {
    strcpy(top, "/tmp/test-archive-XXXXXX");
    return mkdtemp(top) ? chdir(top) : -1;
}

static int tear_down(void **state) {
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
    scoped_buffer struct buffer piece = {0};
    struct packer *packer = packer_open(roots);
    for (int found; (found = packer_next(packer, &piece, &err));) {
        assert_int_equal(found, 1);
        assert_in_range(piece.len, 1, GUEST_PIECE_MAX_BYTES);
        buffer_append(all, piece.data, piece.len);
        assert_true(!unpacker || unpacker_feed(unpacker, piece.data, piece.len, &err) == 0);
    }
    packer_close(packer);
}

static void a_copy_packs_to_the_same_bytes(void **state) {
    size_t total = 0;
    for (unsigned round = 0; round < 12; round++) {
        const struct archive_root from[] = {{"gone", "missing", false}, {"w", "from", round % 2}, {0}};
        const struct archive_root to[] = {{"w", "to", round % 2}, {0}};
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
                   {RECORD_ROOT, TEXT("w")}};
    const struct archive_root roots[] = {{"w", "root", false}, {0}};
    write_file("outside", &(unsigned){1});
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        struct unpacker *unpacker = unpacker_open(roots);
        assert_int_equal(feed(unpacker, RECORD_ROOT, ARCHIVE_VERSION + 1, TEXT("w")), -1);
        assert_int_equal(feed(unpacker, RECORD_ROOT, ARCHIVE_VERSION, TEXT("w")), 0);
        assert_int_equal(feed(unpacker, RECORD_SYMLINK, 0, TEXT("up\0..")), 0);
        assert_false(unpacker_is_whole(unpacker));
        assert_int_equal(feed(unpacker, refused[i].kind, ARCHIVE_VERSION, refused[i].text, refused[i].len), -1);
        unpacker_close(unpacker);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_copy_packs_to_the_same_bytes, set_up, tear_down),
        cmocka_unit_test_setup_teardown(no_record_reaches_outside_its_root, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
