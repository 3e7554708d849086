/* Turns folders into an archive, one piece for each call, so that the guest's loop keeps turning during a save.
 * It walks the folders and decides where pieces end, from names and sizes alone, so piece.c need not read a piece that
 * has not changed. It passes over the parts of a root whose pieces the cache can repeat. */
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
#include "worker/guest/checkpoint/cursor.h"
#include "worker/guest/checkpoint/piece.h"
#include "worker/guest/files/attributes.h"
#include "worker/guest/files/image.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/starvation.h"

#define RUN_MAX_BYTES MIB            /* Of a file's data in one piece. */
#define LARGE_BYTES (256 * KIB)      /* A file of this size shares no piece with another. */
#define TYPICAL_BYTES (256 * KIB)    /* Of a piece of small files. */
#define ENTRY_WEIGHT_BYTES 256       /* What each entry adds to a piece's size when choosing where the piece ends. */
#define PIECE_FULL_BYTES (768 * KIB) /* Leaves room for the largest file that is not large. */
#define BOUNDARY_SHIFT (64 - 18)     /* The rolling hash finds a boundary once in 256 KiB on average. */
#define MAX_STEPS 1024               /* In one call. */
_Static_assert(RUN_MAX_BYTES + 16 * KIB <= GUEST_PIECE_MAX_BYTES, "a piece has room for a run and its records");

struct origin {
    UT_hash_handle hh;
    char file[40]; /* Its device and inode. */
    char path[];
};

struct packer {
    struct cursor cursor;
    struct spans *spans; /* The current root's, or NULL before it has begun. */
    bool is_behind;      /* Spans have been repeated since the cursor last moved. */
    bool has_root_ended;
    struct origin *origins; /* The first name of each file that has several. */
    uint64_t gears[256];
    struct piece_cache *cache;
    const json_t *known;

    bool in_file;
    int fd; /* The file being packed, or -1 if its data need not be read yet. */
    enum freshness freshness;
    struct stat info;
    int64_t offset;
    uint64_t path_hash;

    struct piece_draft piece;
    bool cut, finished;
};

struct packer *packer_open(const struct archive_root *roots, struct piece_cache *cache, const json_t *known) {
    struct packer *packer = memory_zeroed(sizeof *packer);
    packer->cursor.root = roots;
    packer->cache = cache;
    packer->known = known;
    packer->fd = packer->cursor.root_fd = -1;
    if (image_is_open())
        image_check_clock();
    piece_cache_begin_save(cache, roots);
    for (size_t i = 0; i < COUNT_OF(packer->gears); i++)
        packer->gears[i] = XXH3_64bits(&(uint8_t){(uint8_t)i}, 1);
    return packer;
}

static void add(struct packer *packer, enum record_kind kind, const char *name) {
    piece_add_record(&packer->piece, kind, 0, 0, name, NULL);
}

static int64_t time_of(const struct packer *packer, const struct stat *info) {
    const int64_t limit_s = INT64_MAX / 1000000000 - 1;
    int64_t seconds = MAX(-limit_s, MIN(limit_s, info->st_mtim.tv_sec));
    return packer->cursor.root->rewritten ? 0 : seconds * 1000000000 + info->st_mtim.tv_nsec;
}

/* Adds a record that has a mode and a time, preceded by a RECORD_OWNER if one is needed. */
static void add_described(struct packer *packer, enum record_kind kind, const struct stat *info, const char *name,
                          const char *target) {
    uint64_t owner = (uint64_t)info->st_uid << 32 | info->st_gid;
    if (packer->cursor.root->kind != ROOT_PLAIN && owner)
        piece_add_record(&packer->piece, RECORD_OWNER, 0, (int64_t)owner, "", NULL);
    piece_add_record(&packer->piece, kind, kind == RECORD_SYMLINK ? 0 : info->st_mode, time_of(packer, info), name,
                     target);
}

/* Ends the piece after a small file if the hash of its path says so. A larger file is more likely to end the piece. */
static void maybe_end_piece(struct packer *packer, int64_t size) {
    packer->cut |= packer->path_hash % TYPICAL_BYTES < (uint64_t)size + ENTRY_WEIGHT_BYTES;
}

/* Gives a record to the unchanged folders that lead to the current entry. */
static void record_levels(struct packer *packer) {
    for (; packer->cursor.recorded < packer->cursor.depth; packer->cursor.recorded++) {
        const struct level *outer = &packer->cursor.levels[packer->cursor.recorded - 1];
        add(packer, RECORD_KEPT_FOLDER, outer->entries[outer->next - 1]->d_name);
    }
}

static int add_folder(struct packer *packer, const char *name, const struct stat *info, enum difference difference,
                      struct error *err) {
    int entered = cursor_enter(&packer->cursor, name, info, difference, err);
    if (entered > 0 && difference != DIFFERENCE_BELOW)
        add(packer, RECORD_FOLDER, name);
    return entered;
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
    if (cursor_level(&packer->cursor)->sealed || packer->cursor.path.len >= PATH_MAX ||
        !headroom_take(sizeof *origin + packer->cursor.path.len))
        return NULL;
    origin = memory_zeroed(sizeof *origin + packer->cursor.path.len);
    memcpy(origin->file, file, sizeof file);
    memcpy(origin->path, packer->cursor.path.data + 1, packer->cursor.path.len);
    HASH_ADD(hh, packer->origins, file, sizeof file, origin);
    return NULL;
}

static bool is_sparse(const struct stat *info) {
    return info->st_blocks * 512 < info->st_size;
}

static int open_file(const struct packer *packer, int parent_fd, const char *name, const struct stat *info) {
    bool locked = cursor_lacks(&packer->cursor, info, S_IRUSR);
    if (locked)
        fchmodat(parent_fd, name, info->st_mode | S_IRUSR, 0);
    int fd = openat(parent_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd >= 0 && locked)
        fchmod(fd, info->st_mode);
    return fd;
}

static void add_attributes(struct packer *packer, int parent_fd, const char *name) {
    scoped_json json_t *attributes = packer->cursor.root->kind == ROOT_PLAIN ? NULL : attributes_read(parent_fd, name);
    const char *attribute;
    json_t *value;
    json_object_foreach (attributes, attribute, value)
        piece_add_record(&packer->piece, RECORD_ATTRIBUTE, 0, 0, attribute, json_string_value(value));
}

static int begin_file(struct packer *packer, struct level *level, const char *name, const struct stat *info,
                      struct error *err) {
    /* A file that is readable only through a temporary chmod must be read now. */
    bool must_read = packer->cursor.root->rewritten || level->sealed || cursor_lacks(&packer->cursor, info, S_IRUSR);
    packer->freshness = must_read ? FRESHNESS_UNSETTLED : piece_cache_judge(packer->cache, &level->folder, info);
    scoped_fd int fd = -1;
    if ((packer->freshness != FRESHNESS_OLD || is_sparse(info)) &&
        (fd = open_file(packer, level->folder.fd, name, info)) < 0)
        return errno == ENOENT ? 0 : cursor_fail(&packer->cursor, err);
    const char *origin = info->st_nlink > 1 ? find_origin(packer, info) : NULL;
    piece_add_record(&packer->piece, origin ? RECORD_HARD_LINK : RECORD_FILE, 0, 0, name, origin);
    if (origin)
        return 0;
    add_attributes(packer, level->folder.fd, name);
    packer->in_file = true;
    packer->fd = take_fd(&fd);
    packer->info = *info;
    packer->offset = 0;
    packer->cut = info->st_size >= (int64_t)LARGE_BYTES;
    return 0;
}

/* No sandbox can make a device, so one that is there is the image's. */
static enum difference compare(const struct packer *packer, const struct level *level, const struct stat *info) {
    const struct archive_root *root = packer->cursor.root;
    if (S_ISCHR(info->st_mode) || S_ISBLK(info->st_mode) ||
        (root->skipped && strcmp(root->skipped, packer->cursor.path.data) == 0))
        return DIFFERENCE_NONE;
    return root->kind == ROOT_IMAGE ? image_compare(packer->cursor.path.data, info, level->difference) : DIFFERENCE_NEW;
}

static int add_entry(struct packer *packer, struct level *level, struct error *err) {
    const char *name = cursor_next(&packer->cursor);
    int parent_fd = level->folder.fd;
    packer->path_hash = XXH3_64bits(packer->cursor.path.data, packer->cursor.path.len);
    struct stat info;
    if (fstatat(parent_fd, name, &info, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : cursor_fail(&packer->cursor, err);
    packer->piece.has_links |= !S_ISDIR(info.st_mode) && info.st_nlink > 1;
    enum difference difference = compare(packer, level, &info);
    if (difference < DIFFERENCE_CHANGED || !S_ISREG(info.st_mode)) {
        enum freshness freshness = piece_cache_judge_unread(packer->cache, &info);
        packer->piece.freshness = MAX(packer->piece.freshness, freshness);
    }
    if (difference < DIFFERENCE_CHANGED) {
        if (packer->cursor.root->kind == ROOT_IMAGE && level->difference >= DIFFERENCE_CHANGED) {
            add(packer, RECORD_KEPT, name);
            maybe_end_piece(packer, 0);
        }
        return difference == DIFFERENCE_BELOW ? add_folder(packer, name, &info, difference, err) : 0;
    }
    record_levels(packer);
    if (S_ISREG(info.st_mode))
        return begin_file(packer, level, name, &info, err);
    maybe_end_piece(packer, 0);
    if (S_ISDIR(info.st_mode))
        return add_folder(packer, name, &info, difference, err);
    char target[PATH_MAX] = "";
    if (S_ISLNK(info.st_mode) && readlinkat(parent_fd, name, target, sizeof target - 1) > 0)
        add_described(packer, RECORD_SYMLINK, &info, name, target);
    else if (S_ISFIFO(info.st_mode))
        add_described(packer, RECORD_PIPE, &info, name, NULL);
    return 0;
}

/* Returns how many bytes belong in this run. A rolling hash picks the boundary, so the same content gets the same
 * boundary even if it has moved within the file. */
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
    if (!is_sparse(&packer->info))
        return size;
    int64_t data = lseek(packer->fd, packer->offset, SEEK_DATA);
    if (data < 0 && errno != ENXIO)
        return size;
    data = data < 0 ? size : MIN(data, size);
    if (data > packer->offset)
        piece_add_record(&packer->piece, RECORD_HOLE, 0, data - packer->offset, "", NULL);
    packer->offset = data;
    int64_t hole = lseek(packer->fd, data, SEEK_HOLE);
    return hole > data ? MIN(hole, size) : size;
}

static int add_run(struct packer *packer, struct error *err) {
    int64_t end = skip_hole(packer);
    size_t wanted = MIN((size_t)(end - packer->offset), RUN_MAX_BYTES - MIN(packer->piece.bytes.len, PIECE_FULL_BYTES));
    char *bytes = piece_reserve_run(&packer->piece, wanted);
    ssize_t got =
        packer->freshness == FRESHNESS_OLD ? (ssize_t)wanted : pread(packer->fd, bytes, wanted, packer->offset);
    if (got < 0)
        return cursor_fail(&packer->cursor, err);
    bool has_shrunk = (size_t)got < wanted;
    size_t len = packer->cursor.root->rewritten ? find_boundary(packer, bytes, (size_t)got) : (size_t)got;
    piece_add_run(&packer->piece,
                  &(struct run){packer->cursor.path.data + 1, &packer->info,
                                has_shrunk ? FRESHNESS_UNSETTLED : packer->freshness, packer->offset, len});
    packer->offset += (int64_t)len;
    packer->cut = len >= LARGE_BYTES;
    if (packer->offset < packer->info.st_size && !has_shrunk)
        return 0;
    add_described(packer, RECORD_END, &packer->info, "", NULL);
    packer->in_file = false;
    close_fd(&packer->fd);
    maybe_end_piece(packer, packer->info.st_size);
    return 0;
}

static int step(struct packer *packer, struct error *err) {
    struct cursor *cursor = &packer->cursor;
    starvation_check();
    if (packer->in_file)
        return add_run(packer, err);
    if (packer->is_behind) {
        packer->is_behind = false;
        return cursor_seek(cursor, spans_repeated_end(packer->spans), err);
    }
    if (cursor->depth) {
        struct level *level = cursor_level(cursor);
        if (level->next < level->count)
            return add_entry(packer, level, err);
        if (cursor->recorded == cursor->depth)
            add_described(packer, RECORD_END, &level->info, "", NULL);
        cursor_leave(cursor);
    } else if (cursor_enter_root(cursor, err) < 0) {
        return -1;
    } else if (cursor->depth) {
        piece_add_record(&packer->piece, RECORD_ROOT, 0, archive_version(cursor->root), cursor->root->name, NULL);
    }
    packer->has_root_ended = !cursor->depth;
    return 0;
}

static void leave_root(struct packer *packer) {
    while (packer->cursor.depth)
        cursor_leave(&packer->cursor);
    forget_origins(packer);
    packer->spans = NULL;
    packer->has_root_ended = packer->is_behind = false;
}

static bool repeat_piece(struct packer *packer, struct packed_piece *piece) {
    const char *key = spans_repeat(packer->spans, packer->known);
    if (!key)
        return false;
    *piece = (struct packed_piece){0};
    memcpy(piece->key, key, GUEST_KEY_BYTES);
    packer->is_behind = true;
    packer->has_root_ended = spans_have_ended(packer->spans);
    return true;
}

static enum packer_step make_piece(struct packer *packer, struct packed_piece *piece, struct error *err) {
    const struct buffer *bytes = &packer->piece.bytes;
    for (int steps = 0; !packer->has_root_ended && !(packer->cut && bytes->len) && bytes->len < PIECE_FULL_BYTES;
         steps++) {
        if (steps == MAX_STEPS)
            return PACKER_SEARCHING;
        if (step(packer, err) < 0)
            return PACKER_FAILED;
    }
    packer->finished = true;
    if (!bytes->len) /* The root is missing. */
        return PACKER_SEARCHING;
    if (piece_finish(&packer->piece, packer->cursor.root_fd, packer->spans, packer->known, piece, err) < 0)
        return PACKER_FAILED;
    if (!packer->in_file)
        spans_end_span(packer->spans, cursor_position(&packer->cursor));
    return PACKER_PIECE;
}

enum packer_step packer_next(struct packer *packer, struct packed_piece *piece, struct error *err) {
    if (packer->finished) {
        piece_clear(&packer->piece);
        packer->cut = packer->finished = false;
    }
    if (packer->has_root_ended) {
        leave_root(packer);
        packer->cursor.root++;
    }
    if (!packer->cursor.root->name)
        return PACKER_ENDED;
    if (!packer->spans)
        packer->spans = piece_cache_begin_root(packer->cache, packer->cursor.root);
    return repeat_piece(packer, piece) ? PACKER_PIECE : make_piece(packer, piece, err);
}

void packer_close(struct packer *packer) {
    if (!packer)
        return;
    leave_root(packer);
    close_fd(&packer->fd);
    close_fd(&packer->cursor.root_fd);
    piece_free(&packer->piece);
    buffer_free(&packer->cursor.path);
    free(packer);
}
