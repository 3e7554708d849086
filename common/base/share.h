/* Divides a limit among its users, so that what one of them holds never leaves another with nothing. A user may hold
 * three quarters of what the others leave free. A lone user so gets most of it, and users who all want more converge
 * on equal parts, with some always free for a newcomer. It needs no list of users. No I/O. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>

struct shared_limit {
    size_t capacity, used;
    bool divided; /* False if there can be only one user, who then may hold all of it. */
};

/* One user's part. */
struct share {
    struct shared_limit *limit;
    size_t used;
};

/* What the user may hold in all. It falls as others take more, and may then be under what the user has. */
static inline size_t share_most(const struct share *share) {
    const struct shared_limit *limit = share->limit;
    size_t others = limit->used - share->used, left = limit->capacity > others ? limit->capacity - others : 0;
    return limit->divided ? left * 3 / 4 : left;
}

/* A user who holds nothing may take all that is free. */
static inline bool share_has_room(const struct share *share, size_t amount) {
    return share->used ? share->used + amount <= share_most(share)
                       : share->limit->used + amount <= share->limit->capacity;
}

static inline void share_take(struct share *share, size_t amount) {
    share->used += amount;
    share->limit->used += amount;
}

static inline void share_give_back(struct share *share, size_t amount) {
    assert(share->used >= amount && share->limit->used >= amount);
    share->used -= amount;
    share->limit->used -= amount;
}
