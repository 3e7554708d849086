/* Turns folders into an archive, one piece for each call, so that the guest's loop keeps turning during a save.
 * Every file is read at every save, because a write through a mapping changes none of its times. */
#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <uthash.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/base/memory.h"
#include "common/wire/frame.h"
#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/starvation.h"

#define RUN_MAX_BYTES MIB            /* Of a file's data in one piece. */
#define LARGE_BYTES (256 * KIB)      /* A file of this size shares no piece with another. */
#define TYPICAL_BYTES (256 * KIB)    /* Of a piece of small files. */
#define ENTRY_WEIGHT_BYTES 256       /* What a name counts for in that. */
#define PIECE_FULL_BYTES (768 * KIB) /* Leaves room for the largest file that is not large. */
#define BOUNDARY_SHIFT (64 - 18)     /* One place in 256 KiB ends a run of shifting content. */
_Static_assert(RUN_MAX_BYTES + 16 * KIB <= GUEST_PIECE_MAX_BYTES, "a piece has room for a run and its records");

struct level {
    int fd, count, next;
    struct dirent **entries;
    struct stat info;
    size_t path_len;
    bool sealed; /* It or a folder above it is closed to its owner, so no hard link can be made through it. */
};

struct origin {
    UT_hash_handle hh;
    char file[40]; /* Its device and inode. */
    char path[];
};

struct packer {
    const struct archive_root *root;
    struct level levels[ARCHIVE_MAX_DEPTH];
    size_t depth;
    struct buffer path;     /* Of the current entry, below the root. */
    struct origin *origins; /* The first name of each file that has several. */
    uint64_t gears[256];

    int fd; /* The file that is being read. */
    struct stat info;
    int64_t offset;
    uint64_t path_hash;

    struct buffer *piece;
    bool cut;
};

struct packer *packer_open(const struct archive_root *roots) {
    struct packer *packer = memory_zeroed(sizeof *packer);
    packer->root = roots;
    packer->fd = -1;
    buffer_reserve(&packer->path, 0);
    for (size_t i = 0; i < COUNT_OF(packer->gears); i++)
        packer->gears[i] = XXH3_64bits(&(uint8_t){(uint8_t)i}, 1);
    return packer;
}

static struct record_head head_of(enum record_kind kind, mode_t mode, size_t len, int64_t number) {
    return (struct record_head){htobe16(kind), htobe16(mode & 07777), htobe32((uint32_t)len),
                                htobe64((uint64_t)number)};
}

static void add(struct packer *packer, enum record_kind kind, mode_t mode, int64_t number, const char *name,
                const char *target) {
    size_t name_len = strlen(name) + (target != NULL), target_len = target ? strlen(target) : 0;
    struct record_head head = head_of(kind, mode, name_len + target_len, number);
    buffer_append(packer->piece, &head, sizeof head);
    buffer_append(packer->piece, name, name_len);
    buffer_append(packer->piece, target ? target : "", target_len);
}

static int64_t time_of(const struct packer *packer, const struct stat *info) {
    const int64_t limit_s = INT64_MAX / 1000000000 - 1;
    int64_t seconds = MAX(-limit_s, MIN(limit_s, info->st_mtim.tv_sec));
    return packer->root->rewritten ? 0 : seconds * 1000000000 + info->st_mtim.tv_nsec;
}

static int fail(const struct packer *packer, struct error *err) {
    return error_errno(err, "read %s%.200s", packer->root->path, packer->path.data);
}

/* Names decide where pieces of small files end, with a chance that grows with the file. */
static void maybe_end_piece(struct packer *packer, int64_t size) {
    packer->cut |= packer->path_hash % TYPICAL_BYTES < (uint64_t)size + ENTRY_WEIGHT_BYTES;
}

static bool lacks(const struct stat *info, mode_t needed) {
    return (info->st_mode & needed) != needed;
}

/* Of the folder that is being listed. scandirat() passes its filter no argument. */
static size_t listed;
static bool listing_is_cut;

static int is_child(const struct dirent *entry) {
    listing_is_cut = listing_is_cut || (++listed % 4096 == 0 && !headroom_take(4096 * sizeof *entry));
    return !listing_is_cut && strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **one, const struct dirent **other) {
    return strcmp((*one)->d_name, (*other)->d_name);
}

/* A folder that its owner cannot read is opened up until leave(). */
static int enter(struct packer *packer, int parent_fd, const char *name, const struct stat *info, struct error *err) {
    if (packer->depth == ARCHIVE_MAX_DEPTH)
        return error_set(err, ERROR_INVALID, "folders in %s are nested deeper than the limit of %d", packer->root->path,
                         ARCHIVE_MAX_DEPTH - 1);
    bool closed = lacks(info, S_IRUSR | S_IXUSR);
    if (closed)
        fchmodat(parent_fd, name, info->st_mode | S_IRUSR | S_IXUSR, 0);
    int fd = openat(parent_fd, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | (packer->depth ? O_NOFOLLOW : 0));
    if (fd < 0)
        return errno == ENOENT ? 0 : fail(packer, err);
    if (packer->depth)
        add(packer, RECORD_FOLDER, 0, 0, name, NULL);
    else
        add(packer, RECORD_ROOT, 0, ARCHIVE_VERSION, packer->root->name, NULL);
    struct level *level = &packer->levels[packer->depth];
    *level = (struct level){
        .fd = fd, .info = *info, .path_len = packer->path.len, .sealed = closed || (packer->depth && level[-1].sealed)};
    packer->depth++;
    listed = 0;
    listing_is_cut = false;
    level->count = scandirat(fd, ".", &level->entries, is_child, by_name);
    if (listing_is_cut)
        return errno = ENOMEM, fail(packer, err);
    return level->count < 0 && errno != ENOENT ? fail(packer, err) : 0;
}

static void leave(struct packer *packer) {
    struct level *level = &packer->levels[--packer->depth];
    if (lacks(&level->info, S_IRUSR | S_IXUSR))
        fchmod(level->fd, level->info.st_mode);
    close(level->fd);
    for (int i = 0; i < level->count; i++)
        free(level->entries[i]);
    free((void *)level->entries);
}

static void forget_origins(struct packer *packer) {
    struct origin *origin = packer->origins;
    HASH_CLEAR(hh, packer->origins);
    for (struct origin *next; origin; origin = next) {
        next = origin->hh.next;
        free(origin);
    }
}

/* The path under which this file is in the archive already, or NULL. */
static const char *find_origin(struct packer *packer, const struct stat *info) {
    struct origin *origin;
    char file[sizeof origin->file] = "";
    (void)snprintf(file, sizeof file, "%jx %jx", (uintmax_t)info->st_dev, (uintmax_t)info->st_ino);
    HASH_FIND(hh, packer->origins, file, sizeof file, origin);
    if (origin)
        return origin->path;
    if (packer->levels[packer->depth - 1].sealed || packer->path.len >= PATH_MAX ||
        !headroom_take(sizeof *origin + packer->path.len))
        return NULL;
    origin = memory_zeroed(sizeof *origin + packer->path.len);
    memcpy(origin->file, file, sizeof file);
    memcpy(origin->path, packer->path.data + 1, packer->path.len);
    HASH_ADD(hh, packer->origins, file, sizeof file, origin);
    return NULL;
}

static int open_file(struct packer *packer, int parent_fd, const char *name, const struct stat *info,
                     struct error *err) {
    if (lacks(info, S_IRUSR))
        fchmodat(parent_fd, name, info->st_mode | S_IRUSR, 0);
    scoped_fd int fd = openat(parent_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT ? 0 : fail(packer, err);
    if (lacks(info, S_IRUSR))
        fchmod(fd, info->st_mode);
    const char *origin = info->st_nlink > 1 ? find_origin(packer, info) : NULL;
    add(packer, origin ? RECORD_HARD_LINK : RECORD_FILE, 0, 0, name, origin);
    if (origin)
        return 0;
    packer->fd = take_fd(&fd);
    packer->info = *info;
    packer->offset = 0;
    packer->cut = info->st_size >= (int64_t)LARGE_BYTES;
    return 0;
}

static int add_entry(struct packer *packer, struct level *level, struct error *err) {
    const char *name = level->entries[level->next++]->d_name;
    packer->path.len = level->path_len;
    buffer_append(&packer->path, "/", 1);
    buffer_append(&packer->path, name, strlen(name));
    packer->path_hash = XXH3_64bits(packer->path.data, packer->path.len);
    struct stat info;
    if (fstatat(level->fd, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : fail(packer, err);
    if (S_ISREG(info.st_mode))
        return open_file(packer, level->fd, name, &info, err);
    maybe_end_piece(packer, 0);
    if (S_ISDIR(info.st_mode))
        return enter(packer, level->fd, name, &info, err);
    char target[PATH_MAX] = "";
    if (S_ISLNK(info.st_mode) && readlinkat(level->fd, name, target, sizeof target - 1) > 0)
        add(packer, RECORD_SYMLINK, 0, time_of(packer, &info), name, target);
    else if (S_ISFIFO(info.st_mode))
        add(packer, RECORD_PIPE, info.st_mode, time_of(packer, &info), name, NULL);
    return 0;
}

/* How much of the bytes to take, so that a run ends at the same content wherever that has moved to. */
static size_t find_boundary(const struct packer *packer, const char *bytes, size_t len) {
    uint64_t rolling = 0;
    for (size_t i = LARGE_BYTES; i < len; i++) {
        rolling = (rolling << 1) + packer->gears[(uint8_t)bytes[i]];
        if (rolling >> BOUNDARY_SHIFT == 0)
            return i + 1;
    }
    return len;
}

/* Steps over a hole, and returns where the data that follows it ends. */
static int64_t skip_hole(struct packer *packer) {
    int64_t size = packer->info.st_size;
    if (packer->info.st_blocks * 512 >= size)
        return size;
    int64_t data = lseek(packer->fd, packer->offset, SEEK_DATA);
    if (data < 0 && errno != ENXIO)
        return size;
    data = data < 0 ? size : MIN(data, size);
    if (data > packer->offset)
        add(packer, RECORD_HOLE, 0, data - packer->offset, "", NULL);
    packer->offset = data;
    int64_t hole = lseek(packer->fd, data, SEEK_HOLE);
    return hole > data ? MIN(hole, size) : size;
}

static int add_run(struct packer *packer, struct error *err) {
    struct buffer *piece = packer->piece;
    int64_t end = skip_hole(packer);
    size_t at = piece->len, start = at + sizeof(struct record_head);
    size_t wanted = MIN((size_t)(end - packer->offset), RUN_MAX_BYTES - MIN(at, PIECE_FULL_BYTES));
    buffer_append(piece, &(struct record_head){0}, sizeof(struct record_head));
    if (io_read_at(packer->fd, packer->offset, wanted, piece) < 0)
        return fail(packer, err);
    size_t got = piece->len - start;
    size_t len = packer->root->rewritten ? find_boundary(packer, piece->data + start, got) : got;
    struct record_head head = head_of(RECORD_DATA, 0, len, 0);
    memcpy(piece->data + at, &head, sizeof head);
    piece->len = start + len;
    packer->offset += (int64_t)len;
    packer->cut = len >= LARGE_BYTES;
    if (packer->offset < packer->info.st_size && got == wanted)
        return 0;
    add(packer, RECORD_END, packer->info.st_mode, time_of(packer, &packer->info), "", NULL);
    close_fd(&packer->fd);
    maybe_end_piece(packer, packer->info.st_size);
    return 0;
}

static int step(struct packer *packer, struct error *err) {
    starvation_check();
    if (packer->fd >= 0)
        return add_run(packer, err);
    if (packer->depth) {
        struct level *level = &packer->levels[packer->depth - 1];
        if (level->next < level->count)
            return add_entry(packer, level, err);
        add(packer, RECORD_END, level->info.st_mode, time_of(packer, &level->info), "", NULL);
        leave(packer);
    } else {
        struct stat info;
        packer->path.data[packer->path.len = 0] = '\0';
        bool present = stat(packer->root->path, &info) == 0 && S_ISDIR(info.st_mode);
        if (present && enter(packer, AT_FDCWD, packer->root->path, &info, err) < 0)
            return -1;
    }
    if (!packer->depth) {
        forget_origins(packer);
        packer->root++;
        packer->cut = packer->piece->len > 0;
    }
    return 0;
}

int packer_next(struct packer *packer, struct buffer *piece, struct error *err) {
    piece->len = 0;
    packer->piece = piece;
    packer->cut = false;
    while (packer->root->name && !(packer->cut && piece->len) && piece->len < PIECE_FULL_BYTES)
        if (step(packer, err) < 0)
            return -1;
    return piece->len > 0;
}

void packer_close(struct packer *packer) {
    if (!packer)
        return;
    while (packer->depth)
        leave(packer);
    forget_origins(packer);
    close_fd(&packer->fd);
    buffer_free(&packer->path);
    free(packer);
}
