#include "worker/guest/checkpoint/spans.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "worker/guest/process/headroom.h"

#define ENTRY_BYTES 512 /* What a piece or a span costs to remember, in both lists and beyond its path. */

struct span {
    struct position end;
    size_t first, count; /* Its pieces. */
    bool is_stale, has_links;
};

static size_t span_count(const struct span_list *list) {
    return list->spans.len / sizeof(struct span);
}

static struct span *span_at(const struct span_list *list, size_t index) {
    return (struct span *)(void *)list->spans.data + index;
}

static size_t piece_count(const struct span_list *list) {
    return list->pieces.len / sizeof(struct saved_piece);
}

static const struct saved_piece *piece_at(const struct span_list *list, size_t index) {
    return (const struct saved_piece *)list->pieces.data + index;
}

static void position_free(struct position *position) {
    free(position->path);
    free(position->levels);
}

static void list_free(struct span_list *list) {
    for (size_t i = 0; i < span_count(list); i++)
        position_free(&span_at(list, i)->end);
    buffer_free(&list->spans);
    buffer_free(&list->pieces);
}

void spans_free(struct spans *spans) {
    list_free(&spans->last);
    list_free(&spans->made);
    json_decref(spans->keys);
    *spans = (struct spans){0};
}

void spans_begin_save(struct spans *spans, bool may_repeat) {
    list_free(&spans->last);
    json_decref(spans->keys);
    may_repeat &= spans->made.is_whole;
    *spans = (struct spans){.last = spans->made, .may_repeat = may_repeat, .is_in_step = may_repeat};
    for (size_t i = 0; may_repeat && i < span_count(&spans->last); i++)
        spans->has_changes |= span_at(&spans->last, i)->is_stale;
}

/* In the archive's order, in which a folder ends after all that it holds. */
static int compare_paths(const char *one, const char *other) {
    while (*one && *other) {
        size_t len = strcspn(++one, "/"), other_len = strcspn(++other, "/");
        int order = memcmp(one, other, MIN(len, other_len));
        if (order || len != other_len)
            return order ? order : len < other_len ? -1 : 1;
        one += len;
        other += len;
    }
    return !*one - !*other;
}

/* Returns the span in which the entry at `path` ends. A complete list has such a span for any path, since its last span
 * ends the root. */
static struct span *span_of(const struct span_list *list, const char *path) {
    size_t low = 0;
    for (size_t high = span_count(list) - 1; low < high;) {
        size_t middle = (low + high) / 2;
        if (compare_paths(span_at(list, middle)->end.path, path) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return span_at(list, low);
}

/* Also marks the span in which the entry's folder ends, because the folder's END record holds its time. */
void spans_mark(struct spans *spans, const char *path) {
    spans->has_changes = true;
    if (!spans->may_repeat || !path)
        return;
    scoped_text char *folder = memory_copy(path, (size_t)(strrchr(path, '/') - path));
    span_of(&spans->last, path)->is_stale = span_of(&spans->last, folder)->is_stale = true;
}

void spans_add_piece(struct spans *spans, const struct saved_piece *piece) {
    spans->is_short = spans->is_short || !headroom_take(ENTRY_BYTES);
    if (!spans->is_short)
        buffer_append(&spans->made.pieces, piece, sizeof *piece);
}

static void add_span(struct spans *spans, struct position end) {
    struct span_list *made = &spans->made;
    spans->is_short = spans->is_short || !headroom_take(ENTRY_BYTES + 2 * strlen(end.path));
    if (spans->is_short) {
        position_free(&end);
        return;
    }
    struct span span = {.end = end, .first = made->ended_pieces};
    for (; span.first + span.count < piece_count(made); span.count++) {
        span.is_stale |= piece_at(made, span.first + span.count)->is_recent;
        span.has_links |= piece_at(made, span.first + span.count)->has_links;
    }
    buffer_append(&made->spans, &span, sizeof span);
    made->ended_pieces += span.count;
    made->is_whole = !*end.path;
}

void spans_end_span(struct spans *spans, struct position end) {
    const struct span *old = spans->may_repeat && *end.path ? span_of(&spans->last, end.path) : NULL;
    spans->is_in_step = old && old >= span_at(&spans->last, spans->next) && strcmp(old->end.path, end.path) == 0 &&
                        strcmp(old->end.levels, end.levels) == 0 && old->end.recorded == end.recorded;
    if (spans->is_in_step)
        spans->next = (size_t)(old - span_at(&spans->last, 0)) + 1;
    add_span(spans, end);
}

/* A hard link's record names the file's first path, and a change may come through any of them. So the spans that have
 * such files are packed all or none. */
static bool is_reusable(const struct spans *spans, const struct span *span, const json_t *known) {
    bool reusable = !span->is_stale && !(span->has_links && spans->has_changes);
    for (size_t i = 0; reusable && i < span->count; i++)
        reusable = json_object_getn(known, piece_at(&spans->last, span->first + i)->key, GUEST_KEY_BYTES);
    return reusable;
}

static bool has_unknown_key(const struct span_list *list, const json_t *known) {
    for (size_t i = 0; i < piece_count(list); i++)
        if (!json_object_getn(known, piece_at(list, i)->key, GUEST_KEY_BYTES))
            return true;
    return false;
}

const char *spans_repeat(struct spans *spans, const json_t *known) {
    if (!spans->is_in_step)
        return NULL;
    if (!spans->next && !spans->repeated)
        spans->has_changes = spans->has_changes || has_unknown_key(&spans->last, known);
    const struct span *span = span_at(&spans->last, spans->next);
    if (!spans->repeated && !is_reusable(spans, span, known)) {
        spans->is_in_step = false;
        return NULL;
    }
    const struct saved_piece *piece = piece_at(&spans->last, span->first + spans->repeated++);
    spans_add_piece(spans, piece);
    if (spans->repeated == span->count) {
        add_span(spans, (struct position){text_copy(span->end.path), text_copy(span->end.levels), span->end.recorded});
        spans->repeated = 0;
        spans->is_in_step = ++spans->next < span_count(&spans->last);
    }
    return piece->key;
}

const struct position *spans_repeated_end(const struct spans *spans) {
    return &span_at(&spans->last, spans->next - 1)->end;
}

bool spans_have_ended(const struct spans *spans) {
    return spans->next == span_count(&spans->last);
}

const char *spans_find(struct spans *spans, const char recipe[GUEST_KEY_BYTES]) {
    if (!spans->keys) {
        spans->keys = must(json_object());
        for (size_t i = 0; i < piece_count(&spans->last); i++) {
            const struct saved_piece *piece = piece_at(&spans->last, i);
            if (piece->has_recipe)
                json_object_setn_new_nocheck(spans->keys, piece->recipe, GUEST_KEY_BYTES,
                                             json_stringn_nocheck(piece->key, GUEST_KEY_BYTES));
        }
    }
    return json_string_value(json_object_getn(spans->keys, recipe, GUEST_KEY_BYTES));
}
