#include "worker/fleet/kafka/budget.h"

#include <assert.h>
#include <string.h>
#include <uthash.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/job.h"
#include "worker/fleet/kafka/offsets.h"

/* The memory that a queue takes, with its smallest buffer. A session's queue is charged to its user's account, which
 * limits the number of such queues. */
#define SESSION_QUEUE_BYTES 512
#define USER_QUEUE_BYTES KIB
#define STALL_MS 1000
/* The fewest records to ask for from a queue of new sessions. Most of them may only move to their sessions' queues,
 * which takes no room. */
#define NEW_SESSIONS_PER_FETCH 64

/* A user's records are counted apart by kind, so that a flood of one kind leaves room for the others. */
enum account {
    ACCOUNT_SESSIONLESS,
    ACCOUNT_FIRST,     /* Its session had no other record in memory. */
    ACCOUNT_FOLLOWING, /* Its session already had a record in memory. */
    ACCOUNT_COUNT,
};

enum queue_kind { QUEUE_SESSION, QUEUE_SESSIONLESS, QUEUE_NEW_SESSIONS };

struct budget_user {
    int64_t bytes[ACCOUNT_COUNT];
    int64_t reserve_bytes[ACCOUNT_COUNT]; /* How much of `bytes` comes from the reserve. */
    size_t references;                    /* From charges and queues. */
    UT_hash_handle hh;
    char name[];
};

/* A queue's name in its partition: its kind, and then the session or the user. */
struct queue_name {
    char bytes[1 + NAME_MAX_BYTES];
    size_t len;
};

/* It exists while it has deferred records or, for a session, records in memory. */
struct budget_queue {
    struct budget_partition *partition;
    enum queue_kind kind;
    struct budget_user *user; /* For a session's queue, the user of the record that opened the queue. */
    int64_t held_bytes;       /* Only of a session. */
    struct offsets deferred;
    int64_t deferred_cost; /* What the deferred records would take in memory. */
    int64_t first_cost;    /* The cost of the first deferred record, or 0 if not known. */
    int64_t stalled_until_ms;
    struct budget_queue *prev, *next;
    UT_hash_handle hh;
    char name[];
};

struct budget_partition {
    struct budget *budget;
    struct budget_queue *by_name;
    struct budget_queue *waiting; /* The queues with deferred records, least recently served first. */
    size_t offset_bytes;
};

struct budget {
    const struct budget_limits *limits;
    struct budget_user *users;
    int64_t held_bytes, following_bytes, reserve_bytes;
    size_t startable; /* Sessionless records in memory, and sessions with any there. */
    size_t deferred_records, offset_bytes;
    int64_t deferred_cost;
};

/* The user and the session that a record names. */
struct origin {
    char user[NAME_MAX_BYTES + 1];
    struct queue_name session; /* Of length 0 for none. */
};

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static struct queue_name name_of(enum queue_kind kind, const void *bytes, size_t len) {
    struct queue_name name = {.bytes = {(char)kind}, .len = 1 + len};
    memcpy(name.bytes + 1, bytes, len);
    return name;
}

/* A valid job's key is its session's name. Where an invalid job waits does not matter. */
static struct origin origin_of(const struct record *record) {
    static const char *const fields[] = {"session", "user", NULL};
    const struct message *message = &record->message;
    scoped_json json_t *found =
        codec_salvage(codec_detect(message->value, message->value_len), message->value, message->value_len, fields);
    struct origin origin = {0};
    const char *user = value_get_text(found, "user");
    if (user)
        memcpy(origin.user, user, strnlen(user, NAME_MAX_BYTES));
    if (value_get(found, "session") && message->key_len && message->key_len <= NAME_MAX_BYTES)
        origin.session = name_of(QUEUE_SESSION, message->key, message->key_len);
    return origin;
}

static struct budget_user *user_retain(struct budget *budget, const char *name) {
    size_t len = strlen(name);
    struct budget_user *user;
    HASH_FIND(hh, budget->users, name, len, user);
    if (!user) {
        user = memory_zeroed(sizeof *user + len + 1);
        memcpy(user->name, name, len + 1);
        HASH_ADD_KEYPTR(hh, budget->users, user->name, len, user);
    }
    user->references++;
    return user;
}

static void user_release(struct budget *budget, struct budget_user *user) {
    if (--user->references)
        return;
    HASH_DEL(budget->users, user);
    free(user);
}

static struct budget_queue *queue_find(const struct budget_partition *partition, const struct queue_name *name) {
    struct budget_queue *queue;
    HASH_FIND(hh, partition->by_name, name->bytes, name->len, queue);
    return queue;
}

static void count_queue(const struct budget_queue *queue, int64_t change) {
    if (queue->kind != QUEUE_SESSION)
        return;
    queue->user->bytes[ACCOUNT_FIRST] += change * SESSION_QUEUE_BYTES;
    queue->partition->budget->held_bytes += change * SESSION_QUEUE_BYTES;
}

static struct budget_queue *queue_open(struct budget_partition *partition, const struct queue_name *name,
                                       struct budget_user *user) {
    struct budget_queue *queue = memory_zeroed(sizeof *queue + name->len);
    queue->partition = partition;
    queue->kind = (enum queue_kind)name->bytes[0];
    queue->user = user;
    user->references++;
    memcpy(queue->name, name->bytes, name->len);
    HASH_ADD_KEYPTR(hh, partition->by_name, queue->name, name->len, queue);
    count_queue(queue, 1);
    return queue;
}

static void queue_close_if_empty(struct budget_queue *queue) {
    if (queue->held_bytes || queue->deferred.count)
        return;
    count_queue(queue, -1);
    HASH_DEL(queue->partition->by_name, queue);
    user_release(queue->partition->budget, queue->user);
    free(queue);
}

static size_t offset_bytes_of(const struct budget_queue *queue) {
    return queue->deferred.runs.len + (queue->deferred.count && queue->kind != QUEUE_SESSION ? USER_QUEUE_BYTES : 0);
}

/* Call it before a queue's deferred records change, and count_deferred() after. */
static void uncount_deferred(const struct budget_queue *queue) {
    struct budget *budget = queue->partition->budget;
    budget->deferred_records -= queue->deferred.count;
    budget->deferred_cost -= queue->deferred_cost;
    budget->offset_bytes -= offset_bytes_of(queue);
    queue->partition->offset_bytes -= offset_bytes_of(queue);
}

static void count_deferred(const struct budget_queue *queue) {
    struct budget *budget = queue->partition->budget;
    budget->deferred_records += queue->deferred.count;
    budget->deferred_cost += queue->deferred_cost;
    budget->offset_bytes += offset_bytes_of(queue);
    queue->partition->offset_bytes += offset_bytes_of(queue);
}

static void defer(struct budget_queue *queue, const struct record *record) {
    int64_t cost = (int64_t)record_cost_bytes(record);
    if (!queue->deferred.count) {
        queue->first_cost = cost;
        DL_APPEND(queue->partition->waiting, queue);
    }
    uncount_deferred(queue);
    offsets_push(&queue->deferred, record->place.offset);
    queue->deferred_cost += cost;
    count_deferred(queue);
}

static int64_t mean_cost(const struct budget_queue *queue) {
    return queue->deferred_cost / (int64_t)queue->deferred.count;
}

static int64_t first_cost(const struct budget_queue *queue) {
    return queue->first_cost ? queue->first_cost : mean_cost(queue);
}

/* May close the queue. A skipped record's cost is a guess, so the sum is kept within what is possible. */
static void remove_first(struct budget_queue *queue, int64_t cost) {
    uncount_deferred(queue);
    offsets_pop(&queue->deferred);
    int64_t least = (int64_t)(queue->deferred.count * TASK_OVERHEAD_BYTES);
    queue->deferred_cost = least ? larger(queue->deferred_cost - cost, least) : 0;
    queue->first_cost = 0;
    count_deferred(queue);
    DL_DELETE(queue->partition->waiting, queue);
    if (queue->deferred.count)
        DL_APPEND(queue->partition->waiting, queue);
    queue_close_if_empty(queue);
}

/* Three quarters of the budget go to whoever comes. */
static int64_t common_room(const struct budget *budget) {
    return (int64_t)budget->limits->record_bytes / 4 * 3 - (budget->held_bytes - budget->reserve_bytes);
}

/* The last quarter of the budget is a reserve, so that a flood of jobs leaves room for a new user. An account may hold
 * an eighth as much as remains free in the reserve. Its first record there may take half of the free reserve. */
static int64_t reserve_room(const struct budget *budget, const struct budget_user *user, enum account account) {
    int64_t unused = (int64_t)budget->limits->record_bytes / 4 - budget->reserve_bytes;
    int64_t own = user->reserve_bytes[account];
    return own ? (unused - 8 * own) / 9 : unused / 2;
}

static int64_t account_room(const struct budget *budget, const struct budget_user *user, enum account account) {
    return larger(common_room(budget), reserve_room(budget, user, account));
}

/* ACCOUNT_FOLLOWING records share half of the budget. A session may hold half as much as remains free of that share. */
static int64_t following_room(const struct budget_queue *session) {
    const struct budget *budget = session->partition->budget;
    int64_t unused = (int64_t)budget->limits->record_bytes / 2 - budget->following_bytes;
    return smaller((unused - 2 * session->held_bytes) / 3, account_room(budget, session->user, ACCOUNT_FOLLOWING));
}

/* How many more startable jobs to hold even if the budget is full, so that large records do not leave slots idle. */
static int64_t startable_wanted(const struct budget *budget) {
    return larger((int64_t)budget->limits->startable - (int64_t)budget->startable, 0);
}

/* The record need not fit in the common room, or small ones could keep a large one waiting for ever. */
static bool may_start(const struct budget *budget, const struct budget_user *user, enum account account, int64_t cost) {
    return startable_wanted(budget) || common_room(budget) > 0 || cost <= reserve_room(budget, user, account);
}

static bool session_has_room(const struct budget_queue *session, int64_t cost) {
    if (session->held_bytes)
        return cost <= following_room(session);
    return may_start(session->partition->budget, session->user, ACCOUNT_FIRST, cost);
}

static struct budget_charge hold(struct budget *budget, struct budget_user *user, struct budget_queue *session,
                                 const struct record *record) {
    enum account account = !session ? ACCOUNT_SESSIONLESS : session->held_bytes ? ACCOUNT_FOLLOWING : ACCOUNT_FIRST;
    int64_t cost = (int64_t)record_cost_bytes(record);
    int64_t in_reserve = cost > common_room(budget) && cost <= reserve_room(budget, user, account) ? cost : 0;
    user->references++;
    user->bytes[account] += cost;
    user->reserve_bytes[account] += in_reserve;
    budget->reserve_bytes += in_reserve;
    budget->held_bytes += cost;
    if (account == ACCOUNT_FOLLOWING)
        budget->following_bytes += cost;
    else
        budget->startable++;
    if (session)
        session->held_bytes += cost;
    return (struct budget_charge){
        .user = user, .session = session, .account = (int)account, .bytes = cost, .reserve_bytes = in_reserve};
}

/* Holds the record, under *charge, or defers it in its session's queue. False if neither can be done: it must then wait
 * in its user's queue. */
static bool place(struct budget_partition *partition, struct budget_user *user, const struct queue_name *session_name,
                  const struct record *record, bool may_defer, struct budget_charge *charge) {
    struct budget *budget = partition->budget;
    struct budget_queue *session = session_name->len ? queue_find(partition, session_name) : NULL;
    int64_t cost = (int64_t)record_cost_bytes(record);
    if (!session) {
        if (!may_start(budget, user, session_name->len ? ACCOUNT_FIRST : ACCOUNT_SESSIONLESS, cost))
            return false;
        *charge = hold(budget, user, session_name->len ? queue_open(partition, session_name, user) : NULL, record);
    } else if (!session->deferred.count && session_has_room(session, cost)) {
        *charge = hold(budget, session->user, session, record);
    } else if (may_defer && (!session->deferred.count || record->place.offset >= session->deferred.end)) {
        defer(session, record); /* A later record can be there first only if two users name one session. */
    } else {
        return false;
    }
    return true;
}

static struct queue_name user_queue_name(const struct budget_user *user, bool has_session) {
    return name_of(has_session ? QUEUE_NEW_SESSIONS : QUEUE_SESSIONLESS, user->name, strlen(user->name));
}

bool budget_admit(struct budget_partition *partition, const struct record *record, struct budget_charge *charge) {
    *charge = (struct budget_charge){0};
    struct origin origin = origin_of(record);
    struct budget_user *user = user_retain(partition->budget, origin.user);
    struct queue_name name = user_queue_name(user, origin.session.len);
    /* The user's queue may hold earlier jobs of the same session, which this record must not overtake. */
    struct budget_queue *ahead = queue_find(partition, &name);
    if (ahead || !place(partition, user, &origin.session, record, true, charge))
        defer(ahead ? ahead : queue_open(partition, &name, user), record);
    user_release(partition->budget, user);
    return charge->user;
}

static bool is_first(const struct budget_candidate *candidate) {
    return candidate->queue->deferred.first.offset == candidate->offset;
}

bool budget_take(const struct budget_candidate *candidate, const struct record *record, struct budget_charge *charge) {
    *charge = (struct budget_charge){0};
    if (!is_first(candidate)) /* An earlier record of its queue found no room. */
        return false;
    struct budget_queue *queue = candidate->queue;
    struct budget *budget = queue->partition->budget;
    int64_t cost = queue->first_cost = (int64_t)record_cost_bytes(record);
    if (queue->kind == QUEUE_SESSION) {
        if (!session_has_room(queue, cost))
            return false;
        *charge = hold(budget, queue->user, queue, record);
    } else {
        struct queue_name session =
            queue->kind == QUEUE_NEW_SESSIONS ? origin_of(record).session : (struct queue_name){0};
        if (!place(queue->partition, queue->user, &session, record, budget->offset_bytes < budget->limits->offset_bytes,
                   charge)) {
            /* The session's queue refused the record. Stall, or the record would be fetched again at once. */
            if (session.len && queue_find(queue->partition, &session))
                queue->stalled_until_ms = clock_steady_ms() + STALL_MS;
            return false;
        }
    }
    remove_first(queue, cost);
    return charge->user;
}

bool budget_skip(const struct budget_candidate *candidate) {
    if (!is_first(candidate))
        return false;
    remove_first(candidate->queue, first_cost(candidate->queue));
    return true;
}

/* How many of a queue's deferred records would be held now. *low: so few are in memory that it is time to fetch them.
 */
static int64_t count_fitting(const struct budget_queue *queue, bool *low) {
    const struct budget *budget = queue->partition->budget;
    if (queue->kind == QUEUE_SESSION) {
        int64_t room = following_room(queue), first = first_cost(queue);
        *low = room >= smaller(queue->deferred_cost, queue->held_bytes / 2) || !queue->held_bytes;
        return session_has_room(queue, first) ? 1 + larger(room - first, 0) / mean_cost(queue) : 0;
    }
    enum account account = queue->kind == QUEUE_SESSIONLESS ? ACCOUNT_SESSIONLESS : ACCOUNT_FIRST;
    int64_t room = account_room(budget, queue->user, account);
    *low = room >= smaller(queue->deferred_cost, queue->user->bytes[account] / 8) || startable_wanted(budget);
    if (!may_start(budget, queue->user, account, first_cost(queue)) || clock_steady_ms() < queue->stalled_until_ms)
        return 0;
    int64_t least = queue->kind == QUEUE_NEW_SESSIONS ? NEW_SESSIONS_PER_FETCH : 1;
    return larger(larger(1 + room / mean_cost(queue), startable_wanted(budget)), least);
}

static bool runs_low(const struct budget_queue *queue) {
    bool low;
    return queue && queue->deferred.count && count_fitting(queue, &low) && low;
}

bool budget_release(struct budget_partition *partition, const struct budget_charge *charge) {
    struct budget *budget = partition->budget;
    struct budget_queue *session = charge->session;
    int64_t cost = charge->bytes;
    if (!charge->user)
        return false;
    charge->user->bytes[charge->account] -= cost;
    charge->user->reserve_bytes[charge->account] -= charge->reserve_bytes;
    budget->reserve_bytes -= charge->reserve_bytes;
    budget->held_bytes -= cost;
    if (charge->account == ACCOUNT_FOLLOWING)
        budget->following_bytes -= cost;
    if (session)
        session->held_bytes -= cost;
    budget->startable -= !session || !session->held_bytes;
    bool has_candidates = false;
    if (partition->waiting) {
        struct queue_name name = user_queue_name(charge->user, session);
        has_candidates = runs_low(session) || runs_low(queue_find(partition, &name));
    }
    if (session)
        queue_close_if_empty(session);
    user_release(budget, charge->user);
    return has_candidates;
}

static int compare_candidates(const void *a, const void *b) {
    int64_t first = ((const struct budget_candidate *)a)->offset, second = ((const struct budget_candidate *)b)->offset;
    return (first > second) - (first < second);
}

/* Once any queue runs low, every queue with room is topped up, since their records share the same Kafka batches. */
size_t budget_list_candidates(struct budget_partition *partition, struct budget_candidate *candidates, size_t max,
                              size_t max_bytes) {
    struct budget_queue *queue = partition->waiting;
    while (queue && !runs_low(queue))
        queue = queue->next;
    size_t count = 0, bytes = 0;
    for (queue = queue ? partition->waiting : NULL; queue && count < max && bytes < max_bytes; queue = queue->next) {
        struct offsets_cursor cursor = queue->deferred.first;
        int64_t left = smaller(count_fitting(queue, &(bool){false}), (int64_t)queue->deferred.count);
        for (; left && count < max && bytes < max_bytes; left--) {
            candidates[count++] = (struct budget_candidate){cursor.offset, queue};
            bytes += (size_t)mean_cost(queue);
            offsets_advance(&queue->deferred, &cursor);
        }
    }
    qsort(candidates, count, sizeof *candidates, compare_candidates);
    return count;
}

int64_t budget_lowest_deferred(const struct budget_partition *partition) {
    int64_t lowest = INT64_MAX;
    for (const struct budget_queue *queue = partition->waiting; queue; queue = queue->next)
        lowest = smaller(lowest, queue->deferred.first.offset);
    return lowest;
}

bool budget_has_deferred(const struct budget_partition *partition) {
    return partition->waiting;
}

size_t budget_offset_bytes(const struct budget_partition *partition) {
    return partition->offset_bytes;
}

void budget_clear(struct budget_partition *partition) {
    for (struct budget_queue *queue; (queue = partition->waiting);) {
        partition->waiting = queue->next;
        uncount_deferred(queue);
        offsets_clear(&queue->deferred);
        queue->deferred_cost = 0;
        queue_close_if_empty(queue);
    }
}

struct budget_partition *budget_partition_open(struct budget *budget) {
    struct budget_partition *partition = memory_zeroed(sizeof *partition);
    partition->budget = budget;
    return partition;
}

void budget_partition_close(struct budget_partition *partition) {
    budget_clear(partition);
    assert(!partition->by_name);
    free(partition);
}

struct budget *budget_open(const struct budget_limits *limits) {
    struct budget *budget = memory_zeroed(sizeof *budget);
    budget->limits = limits;
    return budget;
}

struct budget_deferred budget_deferred(const struct budget *budget) {
    return (struct budget_deferred){.records = budget->deferred_records,
                                    .bytes =
                                        (size_t)budget->deferred_cost - budget->deferred_records * TASK_OVERHEAD_BYTES,
                                    .offset_bytes = budget->offset_bytes};
}

void budget_close(struct budget *budget) {
    assert(!budget->users && !budget->held_bytes && !budget->startable && !budget->offset_bytes);
    free(budget);
}
