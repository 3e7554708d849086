/* Sends jobs to the fleet and hands back their replies: the asynchronous core of libsandfleet. Loop thread only.
 *
 * Jobs are sent in the order of their calls, and those for the control topic likewise but ahead of them. Each carries a
 * header that is unique to its call, so a call gets its own result once, whatever ids other calls and clients use.
 *
 * If Kafka may have lost a job or its reply, the job is sent again. That is safe, because an id takes effect once.
 *
 * Events bear the headers of the copy of a job that runs, whose sender may be gone. So a job with tools also carries
 * its hash, by which its tool calls reach every call that waits with the same id and content. */
#pragma once

#include <uv.h>

#include "common/base/settings.h"
#include "common/base/value.h"

#define CLIENT_DEFAULT_WAIT_MS 60000
#define CLIENT_DEFAULT_MAX_BYTES ((size_t)32 << 20)
/* The embedded stack's broker keeps 4 MiB of the records that no reader has asked for yet. */
#define CLIENT_EMBEDDED_MAX_JOBS 1024
#define CLIENT_EMBEDDED_MAX_BYTES ((size_t)3 << 20)
/* An offset for a `process` job that wants none of the earlier output. */
#define PROCESS_PAST_ALL_OUTPUT 1000000000000000

/* A zero is the default. */
struct client_options {
    /* How long calls wait with no sign of a live worker. A long job or a long queue is not that. They wait four times
     * as long while a broker is down or workers are known to be alive, since Kafka may be moving its partitions. */
    int64_t wait_ms;
    size_t max_jobs, max_bytes; /* Of calls that have not ended: 1024 and 32 MiB. Less on the embedded stack. */
    bool unlimited;             /* max_jobs and max_bytes do not apply, because the caller has limits of its own. */
    bool forgetful;             /* Never sets `continues`: for one of several clients that share their sessions. */
    /* Called once for each long wait, with what the calls are waiting for. May be NULL. */
    void (*waiting)(void *arg, const char *reason);
    void *arg;
};

/* Lent. */
struct client_reply {
    bool is_result; /* Otherwise an event. */
    const void *bytes;
    size_t len;
    json_t *body;
};

/* Gets any events, and then once either the result or err, which ends the call. It may use or close the client.
 * ERROR_INVALID means that the job was not sent; any other message says whether it may still run. */
typedef void client_reply_fn(void *arg, const struct client_reply *reply, const struct error *err);

struct client_failure {
    bool lacks_workers; /* Kafka answers, and it is the workers that are missing. */
    bool was_sent;
};

enum client_workers { WORKERS_UNKNOWN, WORKERS_ALIVE, WORKERS_ABSENT };

struct client;
struct client_call;

/* Borrows loop and settings, of which it uses the first namespace. Connects in the background. */
struct client *client_open(uv_loop_t *loop, const struct settings *settings, const struct client_options *options,
                           struct error *err);
/* Copies the job, which is JSON or MessagePack. on_reply never runs before this returns. NULL with ERROR_INVALID if no
 * worker could answer it, or with ERROR_FULL until some call has ended. The call is lent until it ends. */
struct client_call *client_submit(struct client *client, const void *job, size_t len, client_reply_fn *on_reply,
                                  void *arg, struct error *err);
/* Calls `accepted`, with the call's arg, when Kafka first has the job, and so before its own replies. */
void client_on_accepted(struct client_call *call, void (*accepted)(void *arg));
/* Gives the job that traceparent header, if it is valid. Call it before the loop runs again. */
void client_set_trace(struct client_call *call, const char *traceparent);
/* Says why a call failed. Call it from an on_reply that was given err, before any other use of the client. */
struct client_failure client_failure_of(const struct client *client);
void client_note_workers(struct client *client, enum client_workers workers); /* For a caller who can ask Redis. */
/* Whether the jobs and replies topics have been found. If not, it looks for them. */
bool client_is_ready(struct client *client);
void client_abandon(struct client_call *call);       /* Ends it with no callback. A job that was sent still runs. */
bool client_has_unsent(const struct client *client); /* Whether any job is still queued to be sent. */
void client_close(struct client *client);            /* Takes it. Calls end with an error before this returns. */
