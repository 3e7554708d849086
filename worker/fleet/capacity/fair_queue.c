#include "worker/fleet/capacity/fair_queue.h"

#include <assert.h>
#include <utlist.h>

#include "common/base/memory.h"

/* Comparing only the first lines is enough: a served line moves to the back, so every line gets a turn. */
#define MAX_COMPARED_LINES 64

struct fair_line {
    const struct fair_user *user;
    struct fair_entry *entries; /* Never empty. */
    struct fair_line *prev, *next;
    UT_hash_handle hh;
};

void fair_entry_open(struct fair_users *users, struct fair_entry *entry, const char *name) {
    size_t len = strlen(name);
    struct fair_user *user;
    HASH_FIND(hh, users->by_name, name, len, user);
    if (!user) {
        user = memory_zeroed(sizeof *user + len + 1);
        memcpy(user->name, name, len + 1);
        user->turn = ++users->clock;
        HASH_ADD_KEYPTR(hh, users->by_name, user->name, len, user);
    }
    user->entries++;
    *entry = (struct fair_entry){.user = user};
}

void fair_entry_close(struct fair_users *users, struct fair_entry *entry) {
    struct fair_user *user = entry->user;
    assert(!entry->line);
    if (--user->entries)
        return;
    assert(!user->held);
    HASH_DEL(users->by_name, user);
    free(user);
}

void fair_user_add_held(struct fair_users *users, struct fair_user *user, int64_t change) {
    user->held += change;
    user->turn = ++users->clock;
}

bool fair_entry_precedes(const struct fair_entry *entry, const struct fair_entry *other) {
    if (entry->user == other->user)
        return entry->serial < other->serial;
    if (entry->user->held != other->user->held)
        return entry->user->held < other->user->held;
    return entry->user->turn < other->user->turn;
}

static struct fair_line *line_of(const struct fair_queue *queue, const struct fair_user *user) {
    struct fair_line *line;
    HASH_FIND_PTR(queue->by_user, &user, line);
    return line;
}

void fair_queue_add(struct fair_users *users, struct fair_queue *queue, struct fair_entry *entry) {
    assert(!entry->line);
    if (!entry->serial)
        entry->serial = ++users->clock;
    struct fair_line *line = line_of(queue, entry->user);
    if (!line) {
        line = memory_zeroed(sizeof *line);
        line->user = entry->user;
        HASH_ADD_PTR(queue->by_user, user, line);
        DL_APPEND(queue->rotation, line);
    }
    entry->line = line;
    queue->length++;
    if (line->entries && entry->serial < line->entries->serial)
        DL_PREPEND(line->entries, entry);
    else
        DL_APPEND(line->entries, entry);
}

void fair_queue_remove(struct fair_queue *queue, struct fair_entry *entry) {
    struct fair_line *line = entry->line;
    entry->line = NULL;
    queue->length--;
    DL_DELETE(line->entries, entry);
    DL_DELETE(queue->rotation, line);
    if (line->entries) {
        DL_APPEND(queue->rotation, line);
        return;
    }
    HASH_DEL(queue->by_user, line);
    free(line);
}

struct fair_entry *fair_queue_first(const struct fair_queue *queue) {
    struct fair_entry *first = NULL;
    const struct fair_line *line = queue->rotation;
    for (int compared = 0; line && compared < MAX_COMPARED_LINES; line = line->next, compared++)
        if (!first || fair_entry_precedes(line->entries, first))
            first = line->entries;
    return first;
}

struct fair_entry *fair_queue_first_of(const struct fair_queue *queue, const struct fair_user *user) {
    const struct fair_line *line = line_of(queue, user);
    return line ? line->entries : NULL;
}

void fair_queue_visit(const struct fair_queue *queue, bool firsts_only, void (*visit)(struct fair_entry *entry)) {
    for (struct fair_line *line = queue->by_user, *next_line; line; line = next_line) {
        next_line = line->hh.next;
        for (struct fair_entry *entry = line->entries, *next; entry; entry = next) {
            next = firsts_only ? NULL : entry->next;
            visit(entry);
        }
    }
}
