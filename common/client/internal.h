/* What the client's two parts share: client.c sends calls and matches their replies, and silence.c watches the wait. */
#pragma once

#include <uthash.h>

#include "common/client/client.h"
#include "common/client/envelope.h"
#include "common/client/inbox.h"
#include "common/client/sessions.h"
#include "common/net/kafka/producer.h"
#include "common/wire/trace.h"

#define NOTICE_AFTER_MS 3000 /* Of waiting for a topic, or for the answer to a probe. */
#define TOKEN_DIGITS 16

struct client_call {
    struct client *client;
    uint64_t number;
    struct envelope envelope;
    size_t bytes;
    char trace[TRACE_SIZE];
    client_reply_fn *on_reply;
    void (*accepted)(void *arg);
    void *arg;
    bool queued, was_sent, ended, reworded;
    unsigned copy;  /* Counts the times that it has been queued again. */
    unsigned sends; /* Sends that await a delivery report. The producer points to the call for each. */
    struct client_call *prev, *next;
    UT_hash_handle hh;
};

/* The calls that wait to be sent to one topic. Only the first is ever sent, which keeps their order. */
struct send_queue {
    char *topic;
    struct client_call *calls;
    int64_t blocked_ms; /* How long the first has been waiting for its topics. */
    bool paused;        /* Until the next tick, after a failure. */
    bool noticed;
};

enum { QUEUE_CONTROL, QUEUE_JOBS, QUEUE_COUNT };

struct client {
    const struct settings *settings;
    struct client_options options;
    struct producer *producer;
    struct inbox *inbox;
    uv_timer_t tick, soon;
    char token[TOKEN_DIGITS + 1];
    struct send_queue queues[QUEUE_COUNT];
    struct client_call *calls; /* By number, oldest first. */
    uint64_t last_number;
    size_t bytes, undelivered;
    struct known_sessions sessions;
    int64_t last_tick_ms, silent_ms;
    int64_t unchecked_ms; /* How long calls have waited since the reply topics were last checked. */
    bool inbox_stale;     /* It may have missed replies. Nothing is sent until it has been replaced. */
    bool inbox_replaced;
    bool kafka_impaired; /* A broker has been found down during this silence. */
    enum client_workers workers;
    bool probed, noticed, connected, closed;
    struct client_failure failure; /* Why the call that is now ending failed. */
};

enum blame { BLAME_JOB, BLAME_QUEUE, BLAME_WORKERS };

/* Fails every call, except those that the callbacks submit meanwhile. */
void client_fail_all(struct client *client, enum blame blame, const char *reason);
/* Sends a record with the header that identifies its call. `call` is NULL for a probe. */
void client_send_marked(struct client *client, struct message message, const struct client_call *call, done_fn *done,
                        void *arg);
void client_notice(struct client *client, bool *noticed, const char *reason);
char *client_describe_outage(const struct client *client);

void client_watch_silence(struct client *client, int64_t elapsed_ms);
void client_end_silence(struct client *client);
