/* Moves the bytes of files and artifacts between the store and a job's or a result's `data` fields. The recorder
 * copies them in, because a recording must outlast the store's TTL. The player moves them out when a job would not
 * fit a Kafka record. Loop thread only. */
#pragma once

#include "common/base/value.h"
#include "worker/store/store.h"

/* The caller sets the first two fields, which are borrowed. The store is opened when it is first needed. */
struct attachments {
    uv_loop_t *loop;
    const struct settings *settings;
    struct store *store;
};

/* Each changes its argument in place, and goes on after a failure, of which `done` gets the first. Each returns false
 * if there is nothing to do or wait for, and then `done` does not run. */

/* Fetches what a comparison needs: references, up to a limit. Also fetches images for the report, and ignores their
 * failures. */
bool attachments_fetch_result(struct attachments *attachments, json_t *result, done_fn *done, void *arg);
bool attachments_fetch_files(struct attachments *attachments, json_t *job, done_fn *done, void *arg);
bool attachments_store_files(struct attachments *attachments, json_t *job, done_fn *done, void *arg);

void attachments_close(struct attachments *attachments); /* Once nothing is pending. */
