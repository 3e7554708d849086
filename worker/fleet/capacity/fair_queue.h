/* A queue that is fair among the users of a namespace. Each user has a line of their own in it, and the user who holds
 * least goes first. All of a namespace's queues share one table of users. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <uthash.h>

/* One user's share of the work. The struct is freed when the user's last entry is closed. */
struct fair_user {
    int64_t held;  /* Jobs that run here, or that have been handed to another worker. */
    uint64_t turn; /* Set when the user is added or `held` changes. The lower turn breaks a tie. */
    size_t entries;
    UT_hash_handle hh;
    char name[];
};

/* Starts zeroed, as does a queue. */
struct fair_users {
    struct fair_user *by_name;
    uint64_t clock;
};

struct fair_queue {
    struct fair_line *by_user, *rotation;
    int64_t length;
};

/* A place in a queue. Embed it as the first member of the waiting struct. An entry is in one queue at a time. */
struct fair_entry {
    struct fair_user *user;
    uint64_t serial;        /* When it first joined a queue. */
    struct fair_line *line; /* NULL unless it is in a queue. */
    struct fair_entry *prev, *next;
};

void fair_entry_open(struct fair_users *users, struct fair_entry *entry, const char *name);
void fair_entry_close(struct fair_users *users, struct fair_entry *entry);
void fair_user_add_held(struct fair_users *users, struct fair_user *user, int64_t change);
bool fair_entry_precedes(const struct fair_entry *entry, const struct fair_entry *other); /* Of different queues. */

/* Appends the entry to its user's line. An entry that is older than the line's first goes to the front instead, so that
 * a job which waits again keeps its place. */
void fair_queue_add(struct fair_users *users, struct fair_queue *queue, struct fair_entry *entry);
void fair_queue_remove(struct fair_queue *queue, struct fair_entry *entry);
struct fair_entry *fair_queue_first(const struct fair_queue *queue); /* NULL if it is empty. */
struct fair_entry *fair_queue_first_of(const struct fair_queue *queue, const struct fair_user *user);
/* Visits every entry, or only each user's first. The visitor may remove the one that it is given, and no other. */
void fair_queue_visit(const struct fair_queue *queue, bool firsts_only, void (*visit)(struct fair_entry *entry));
