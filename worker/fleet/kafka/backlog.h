/* The records that this worker has read from one namespace's partitions and not yet answered. It gives each to an
 * owner, once progress.c trusts the partition, and tells progress.c which are answered. A job that budget.c defers is
 * fetched again later, and gets its owner then. Owners get a session's jobs in the order of their partition. */
#pragma once

#include "worker/fleet/capacity/scheduler.h"
#include "worker/fleet/kafka/budget.h"

struct backlog;
struct backlog_entry; /* One unanswered record. */
struct intake;

struct backlog_hooks {
    /* Returns the entry's owner, who must in the end answer or abandon it. The record is lent. */
    void *(*received)(void *arg, struct backlog_entry *entry, const struct record *record);
    /* The partition is another reader's. The owner should abandon the entry, unless its job has started. */
    void (*revoked)(void *owner);
    /* The entry is gone, because the partition is being read afresh. If `replaced`, the record may not come again. */
    void (*forgotten)(void *owner, bool replaced);
};

/* Borrows all. */
struct backlog *backlog_open(const struct tenant *tenant, struct scheduler *scheduler,
                             const struct backlog_hooks *hooks, void *arg);
void backlog_set_limits(struct backlog *backlog, struct budget_limits limits); /* In place of the settings' own. */
void backlog_tick(struct backlog *backlog);
void backlog_leave_group(struct backlog *backlog);
void backlog_close(struct backlog *backlog);

/* From the intake. */
void backlog_set_intake(struct backlog *backlog, struct intake *intake);
void backlog_assign(struct backlog *backlog, bool control, int32_t number);
void backlog_revoke_all(struct backlog *backlog);
void backlog_receive(struct backlog *backlog, const struct record *record);
/* The intake has delivered every record below offset, except aborted records and transaction markers. */
void backlog_reach_end(struct backlog *backlog, bool control, int32_t number, int64_t offset);

/* From an entry's owner. Each takes NULL for the entry. */
bool backlog_is_reader(const struct backlog_entry *entry); /* Whether its partition is still assigned. */
/* The offset below which all records of the entry's partition are answered, or 0. */
int64_t backlog_floor(const struct backlog_entry *entry);
void backlog_answered(struct backlog_entry *entry, const struct record_place *place); /* Takes entry. */
void backlog_abandon(struct backlog_entry *entry); /* Takes entry, and leaves its record for the next reader. */

bool backlog_is_noted(const struct backlog *backlog); /* Redis knows of every reply. */
size_t backlog_held_bytes(const struct backlog *backlog);
struct budget_deferred backlog_deferred(const struct backlog *backlog); /* The jobs that are kept outside memory. */
size_t backlog_assigned_count(const struct backlog *backlog);           /* Of the jobs topic's partitions. */
