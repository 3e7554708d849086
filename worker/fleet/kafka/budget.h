/* Decides which of a namespace's waiting jobs are held in memory. The others are deferred: only their offsets are kept,
 * and backlog.c fetches them again when there is room. So a partition is read on, whatever waits in it.
 *
 * Deferred records wait in first-in, first-out queues. A partition has one for each session that has a job in memory or
 * has just had one, and two for each user: for jobs with no session, and for sessions that have found no room yet.
 * docs/internals/backlog.md gives the shares. */
#pragma once

#include "worker/fleet/kafka/record.h"

struct budget;
struct budget_partition;
struct budget_queue;

struct budget_limits {
    size_t record_bytes; /* For the records in memory, with their tasks. */
    size_t offset_bytes; /* For the queues of deferred records. */
    size_t startable;    /* This many jobs that could start now are held in memory, whatever their size. */
};

/* What one record in memory counts against. */
struct budget_charge {
    struct budget_user *user; /* NULL for no charge. */
    struct budget_queue *session;
    int account;
    int64_t bytes, reserve_bytes;
};

/* A deferred record that is worth fetching. It is valid until it is taken or skipped, or its partition is cleared. */
struct budget_candidate {
    int64_t offset;
    struct budget_queue *queue;
};

struct budget_deferred {
    size_t records, bytes; /* The bytes are those of the keys, headers and values. */
    size_t offset_bytes;
};

struct budget *budget_open(const struct budget_limits *limits); /* Borrows limits. */
struct budget_deferred budget_deferred(const struct budget *budget);
void budget_close(struct budget *budget); /* After its partitions. */

struct budget_partition *budget_partition_open(struct budget *budget);
/* INT64_MAX if no record is deferred. Takes time linear in the number of queues. */
int64_t budget_lowest_deferred(const struct budget_partition *partition);
bool budget_has_deferred(const struct budget_partition *partition);
size_t budget_offset_bytes(const struct budget_partition *partition);
void budget_clear(struct budget_partition *partition);           /* Forgets the deferred records. Charges stay. */
void budget_partition_close(struct budget_partition *partition); /* After each charge has been released. */

/* For the partition's next record. True if it is to be held, under *charge, and false if it has been deferred. */
bool budget_admit(struct budget_partition *partition, const struct record *record, struct budget_charge *charge);
/* Releases a record's charge. True if deferred records should now be fetched. False does not rule that out, since only
 * the queues of the record's session and user are checked. */
bool budget_release(struct budget_partition *partition, const struct budget_charge *charge);

/* Gives at most `max` candidates, by offset, for records that cost about max_bytes. None, until a queue runs low. */
size_t budget_list_candidates(struct budget_partition *partition, struct budget_candidate *candidates, size_t max,
                              size_t max_bytes);
/* As budget_admit(), for each candidate in turn. The room may have gone meanwhile. */
bool budget_take(const struct budget_candidate *candidate, const struct record *record, struct budget_charge *charge);
/* Drops a candidate that Kafka no longer has. Returns false, and does nothing, unless it is first in its queue. */
bool budget_skip(const struct budget_candidate *candidate);
