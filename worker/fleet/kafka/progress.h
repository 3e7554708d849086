/* How far one partition has been answered. It notes each reply in Redis, and then commits the offset to Kafka.
 *
 * An offset alone does not name a record: the topic may have been deleted and created again, or may have lost its
 * newest records, and a consumer is told of neither. So Redis keeps anchors, which are the offsets and fingerprints of
 * some records that were read. Nothing is noted or committed until the anchor before it has been fetched again and
 * found unchanged. If it has changed, what Redis knows is cut back to the newest anchor that holds, and reading starts
 * again from there. */
#pragma once

#include "worker/fleet/kafka/record.h"
#include "worker/fleet/tenant.h"

struct progress;
struct intake;

/* Either may run inside any call here. */
struct progress_hooks {
    void (*trusted)(void *arg); /* progress_is_trusted() has become true. */
    /* What was read so far may not be in the partition, and reading starts again. The intake's next record is the
     * first that counts. */
    void (*restarted)(void *arg);
};

/* Borrows all. */
struct progress *progress_open(const struct tenant *tenant, struct intake *intake, bool control, int32_t number,
                               const struct progress_hooks *hooks, void *arg);
void progress_close(struct progress *progress); /* After the intake and Redis have been closed. */

void progress_assign(struct progress *progress);
void progress_revoke(struct progress *progress); /* Replies are still noted, until the next reader begins. */

/* Whether the records that the intake gives are known to continue what Redis has noted. None may be offered unless so.
 */
bool progress_is_trusted(const struct progress *progress);
void progress_doubt(struct progress *progress); /* Ends that trust until the last record read has been fetched again. */
void progress_went_back(struct progress *progress); /* The same, because the intake has gone back to a lower offset. */
void progress_refute(struct progress *progress);    /* Only while trusted: a record that was read has changed. */

/* While this record is unchanged, so are all that have been read. */
struct anchor progress_last_anchor(const struct progress *progress);
void progress_read(struct progress *progress, const struct record *record); /* Only while trusted, and in order. */
void progress_answered(struct progress *progress, const struct record_place *place); /* The broker has its reply. */
/* Starts noting what is new, and retries what has failed. All below floor is answered. */
void progress_update(struct progress *progress, int64_t floor, bool deferring);
/* Whether Redis has noted every reply and the floor. Also true while noting is impossible, as when Kafka does not
 * answer. */
bool progress_is_noted(const struct progress *progress, int64_t floor);
