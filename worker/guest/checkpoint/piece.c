#include "worker/guest/checkpoint/piece.h"

#include <endian.h>
#include <string.h>
#include <sys/param.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/base/memory.h"
#include "worker/guest/files/image.h"
#include "worker/guest/files/workspace.h"

struct gap {
    size_t at, len, path_at; /* `at` is where its record begins. */
    int64_t offset, changed_ns;
};

static struct record_head head_of(enum record_kind kind, mode_t mode, size_t len, int64_t number) {
    return (struct record_head){htobe16(kind), htobe16(mode & 07777), htobe32((uint32_t)len),
                                htobe64((uint64_t)number)};
}

void piece_add_record(struct piece_draft *draft, enum record_kind kind, mode_t mode, int64_t number, const char *name,
                      const char *target) {
    size_t at = draft->bytes.len, name_len = strlen(name) + (target != NULL), target_len = target ? strlen(target) : 0;
    struct record_head head = head_of(kind, mode, name_len + target_len, number);
    buffer_append(&draft->bytes, &head, sizeof head);
    buffer_append(&draft->bytes, name, name_len);
    buffer_append(&draft->bytes, target ? target : "", target_len);
    buffer_append(&draft->recipe, draft->bytes.data + at, draft->bytes.len - at);
}

char *piece_reserve_run(struct piece_draft *draft, size_t len) {
    return buffer_reserve(&draft->bytes, sizeof(struct record_head) + len) + sizeof(struct record_head);
}

void piece_add_run(struct piece_draft *draft, const struct run *run) {
    int64_t changed_ns = file_time_ns(run->info->st_ctim);
    if (run->freshness == FRESHNESS_OLD && run->len) {
        struct gap gap = {draft->bytes.len, run->len, draft->gap_paths.len, run->offset, changed_ns};
        buffer_append(&draft->gaps, &gap, sizeof gap);
        buffer_append(&draft->gap_paths, run->path, strlen(run->path) + 1);
    }
    struct record_head head = head_of(RECORD_DATA, 0, run->len, 0);
    memcpy(buffer_reserve(&draft->bytes, sizeof head + run->len), &head, sizeof head);
    buffer_commit(&draft->bytes, sizeof head + run->len);
    const int64_t source[] = {(int64_t)run->info->st_dev, (int64_t)run->info->st_ino, changed_ns, run->offset};
    buffer_append(&draft->recipe, &head, sizeof head);
    buffer_append(&draft->recipe, source, sizeof source);
    draft->freshness = MAX(draft->freshness, run->freshness);
    draft->has_data = true;
}

/* A background process may have changed the file just now. Then the piece gets what is there, as if the file had been
 * caught half written. Fails with errno. */
static int fill(struct piece_draft *draft, int root_fd, const struct gap *gap) {
    struct stat info;
    scoped_fd int fd =
        workspace_open_file(&(struct workspace){.fd = root_fd}, draft->gap_paths.data + gap->path_at, &info);
    if (fd < 0 && errno != ENOENT && errno != ENOTDIR && errno != EISDIR && errno != ENXIO)
        return -1;
    char *record = draft->bytes.data + gap->at, *data = record + sizeof(struct record_head);
    ssize_t got = fd < 0 ? 0 : pread(fd, data, gap->len, gap->offset);
    if (got < 0)
        return -1;
    size_t len = (size_t)got;
    if (len < gap->len || file_time_ns(info.st_ctim) != gap->changed_ns)
        draft->freshness = FRESHNESS_UNSETTLED;
    if (len == gap->len)
        return 0;
    struct record_head head = head_of(RECORD_DATA, 0, len, 0);
    memcpy(record, &head, sizeof head);
    memmove(data + len, data + gap->len, draft->bytes.len - (gap->at + sizeof head + gap->len));
    draft->bytes.len -= gap->len - len;
    return 0;
}

static void hash(const struct buffer *bytes, char key[GUEST_KEY_BYTES]) {
    XXH128_canonical_t canonical;
    _Static_assert(sizeof canonical == GUEST_KEY_BYTES, "a key is the whole hash");
    XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes->data, bytes->len));
    memcpy(key, &canonical, sizeof canonical);
}

int piece_finish(struct piece_draft *draft, int root_fd, struct spans *spans, const json_t *known,
                 struct packed_piece *piece, struct error *err) {
    struct saved_piece saved = {.has_links = draft->has_links};
    hash(&draft->recipe, saved.recipe);
    const char *key = draft->has_data && draft->freshness == FRESHNESS_OLD ? spans_find(spans, saved.recipe) : NULL;
    *piece = (struct packed_piece){0};
    if (key && json_object_getn(known, key, GUEST_KEY_BYTES)) {
        memcpy(piece->key, key, GUEST_KEY_BYTES);
    } else {
        /* Fill the gaps from last to first: a short read moves the bytes after it, which would displace any unfilled
         * gap there. */
        const struct gap *gaps = (const void *)draft->gaps.data;
        for (size_t i = draft->gaps.len / sizeof *gaps; i-- > 0;)
            if (fill(draft, root_fd, &gaps[i]) < 0)
                return error_errno(err, "read %.200s", draft->gap_paths.data + gaps[i].path_at);
        hash(&draft->bytes, piece->key);
        piece->bytes = draft->bytes.data;
        piece->len = draft->bytes.len;
    }
    memcpy(saved.key, piece->key, GUEST_KEY_BYTES);
    saved.has_recipe = draft->has_data && draft->freshness != FRESHNESS_UNSETTLED;
    saved.is_recent = draft->freshness != FRESHNESS_OLD;
    spans_add_piece(spans, &saved);
    return 0;
}

void piece_clear(struct piece_draft *draft) {
    draft->bytes.len = draft->recipe.len = draft->gaps.len = draft->gap_paths.len = 0;
    draft->freshness = FRESHNESS_OLD;
    draft->has_data = draft->has_links = false;
}

void piece_free(struct piece_draft *draft) {
    buffer_free(&draft->bytes);
    buffer_free(&draft->recipe);
    buffer_free(&draft->gaps);
    buffer_free(&draft->gap_paths);
}
