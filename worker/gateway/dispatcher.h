/* Sends jobs to the queue for the REST routes and for MCP. It validates each job as a worker would, scopes it to its
 * user, limits how many wait, and fails fast when no worker is alive. It owns a queue client for each namespace, the
 * view of Redis, the store and the users' shares. Loop thread only. */
#pragma once

#include "common/client/client.h"
#include "common/view/view.h"
#include "common/wire/codec.h"
#include "common/wire/trace.h"
#include "worker/gateway/limits.h"
#include "worker/store/store.h"

struct dispatcher {
    uv_loop_t *loop;
    const struct settings *settings;
    struct view *view; /* NULL without --redis. */
    struct store *store;
    struct limits limits;
    size_t submissions; /* How many have not ended. */

    int64_t wait_ms;
    struct tenant *tenants;
    uv_timer_t worker_check;
};

/* Why a job has no result. */
struct dispatch_error {
    int status; /* HTTP's. */
    const char *name, *message;
};

/* What has happened to a job. It has a reply or an error, or else says only that Kafka has the job. Lent. */
struct job_update {
    const char *id;                   /* As the caller knows it. NULL if there is no valid one. */
    const char *hash;                 /* Of the job's content, on the queue. */
    const struct client_reply *reply; /* Its bytes are NULL if they no longer match its body. */
    const struct dispatch_error *error;
    bool was_sent; /* With an error: the job may still run. */
};

/* A result or an error is the last update, and by then *slot is NULL. It may run before dispatcher_submit() returns. */
typedef void update_fn(void *arg, const struct job_update *update);

struct submission; /* A job that has been submitted, until its last update. */

/* Borrows loop and settings. After wait_ms with no sign of a worker, submissions fail. */
struct dispatcher *dispatcher_open(uv_loop_t *loop, const struct settings *settings, int64_t wait_ms,
                                   struct error *err);
int dispatcher_add_namespace(struct dispatcher *dispatcher, const char *namespace,
                             struct error *err); /* Before its first job. */

/* Checks the job, gives it an id if it has none, and sends it as that identity, which must outlive it. It changes the
 * job. *slot holds the submission until it ends. trace is a traceparent, or NULL. With no on_update, nobody could send
 * the job again, so it goes to the queue even if no worker is alive. */
void dispatcher_submit(struct dispatcher *dispatcher, const struct identity *identity, const char *trace, json_t *job,
                       enum encoding encoding, struct submission **slot, update_fn *on_update, void *arg);
void dispatcher_cancel(struct dispatcher *dispatcher, const struct identity *identity, const char *id);
/* Each takes the submission in the slot, if there is one, and ends it without an update. */
void submission_abandon(struct submission **slot); /* A job that was sent still runs. */
void submission_cancel(struct submission **slot);

bool dispatcher_lacks_workers(struct dispatcher *dispatcher,
                              const char *namespace); /* Whether Redis last said that it has no worker. */
/* NULL if a job of some namespace would find a worker, as far as is known. */
const struct dispatch_error *dispatcher_readiness(struct dispatcher *dispatcher);

void dispatcher_stop(struct dispatcher *dispatcher); /* Fails every submission, and any later one. */
/* Takes it, once the store's streams are closed. The loop must run to free it. */
void dispatcher_close(struct dispatcher *dispatcher);
