#include "common/client/client.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/client/internal.h"
#include "common/net/kafka/log.h"

#define CALL_HEADER "sandfleet-call"
#define JOB_HEADER "sandfleet-job"
#define TICK_MS 250
#define CONNECT_WAIT_MS 10000 /* Brokers that have never answered are more likely misspelt than restarting. */
#define OWN_TOPIC_WAIT_MS 5000
#define CALL_TEXT_SIZE (TOKEN_DIGITS + 34)

/* What CALL_HEADER says after the client's token. A probe has the number 0. */
struct mark {
    uint64_t number;
    unsigned copy;
};

static struct send_queue *queue_of(const struct client_call *call) {
    return &call->client->queues[call->envelope.control ? QUEUE_CONTROL : QUEUE_JOBS];
}

void client_abandon(struct client_call *call) {
    struct send_queue *queue = queue_of(call);
    if (call->queued)
        DL_DELETE(queue->calls, call);
    if (!queue->calls)
        *queue = (struct send_queue){.topic = queue->topic};
    HASH_DEL(call->client->calls, call); // NOLINT(clang-analyzer-core.NullDereference): it is in the table.
    call->client->bytes -= call->bytes;
    call->ended = true;
    envelope_free(&call->envelope);
    if (!call->sends)
        free(call);
}

static void call_end(struct client_call *call, const struct client_reply *result, const struct error *err) {
    client_reply_fn *on_reply = call->on_reply;
    void *arg = call->arg;
    call->client->failure.was_sent = call->was_sent;
    client_abandon(call);
    on_reply(arg, result, err);
}

static void call_fail(struct client_call *call, enum blame blame, const char *reason) {
    struct client *client = call->client;
    struct error err;
    error_set(&err, blame == BLAME_JOB && !call->was_sent ? ERROR_INVALID : ERROR_TRANSIENT, "%.480s; %s", reason,
              call->was_sent ? "the job may still run" : "the job was not sent");
    client->failure.lacks_workers = blame == BLAME_WORKERS;
    call_end(call, NULL, &err);
    client->failure.lacks_workers = false;
}

struct client_failure client_failure_of(const struct client *client) {
    return client->failure;
}

void client_fail_all(struct client *client, enum blame blame, const char *reason) {
    for (uint64_t last = client->last_number; client->calls && client->calls->number <= last;)
        call_fail(client->calls, blame, reason); // NOLINT(clang-analyzer-unix.Malloc): it leaves the table.
}

void client_send_marked(struct client *client, struct message message, const struct client_call *call, done_fn *done,
                        void *arg) {
    char mark[CALL_TEXT_SIZE];
    int len =
        snprintf(mark, sizeof mark, "%s-%" PRIu64 "-%u", client->token, call ? call->number : 0, call ? call->copy : 0);
    struct header headers[3] = {{CALL_HEADER, mark, (size_t)len}};
    size_t count = 1;
    if (call && *call->trace)
        headers[count++] = (struct header){TRACE_HEADER, call->trace, strlen(call->trace)};
    if (call && call->envelope.tools_hash)
        headers[count++] = (struct header){JOB_HEADER, call->envelope.tools_hash, strlen(call->envelope.tools_hash)};
    message.headers = headers;
    message.header_count = count;
    client->undelivered++;
    producer_send(client->producer, &message, done, arg);
}

static int by_number(const struct client_call *a, const struct client_call *b) {
    return (a->number > b->number) - (a->number < b->number);
}

/* Safe even if the first copy arrived, because a job takes effect once. */
static void requeue(struct client_call *call) {
    struct send_queue *queue = queue_of(call);
    if (call->queued)
        return;
    call->queued = queue->paused = true;
    call->copy++;
    DL_INSERT_INORDER(queue->calls, call, by_number);
}

void client_on_accepted(struct client_call *call, void (*accepted)(void *arg)) {
    call->accepted = accepted;
}

void client_set_trace(struct client_call *call, const char *traceparent) {
    trace_read(call->trace, traceparent, strlen(traceparent));
}

static void report_accepted(struct client_call *call) {
    void (*accepted)(void *arg) = call->accepted;
    call->accepted = NULL;
    accepted(call->arg);
}

static void on_delivered(void *arg, const struct error *err) {
    struct client_call *call = arg;
    assert(call->sends > 0 && call->client->undelivered > 0);
    call->client->undelivered--;
    call->sends--;
    if (call->ended && !call->sends)
        free(call);
    else if (!call->ended && err && err->kind == ERROR_INVALID &&
             call->copy > 0) /* An earlier copy may have arrived. */
        call_fail(call, BLAME_QUEUE, err->message);
    else if (!call->ended && err && err->kind == ERROR_INVALID)
        call_end(call, NULL, err);
    else if (!call->ended && err)
        requeue(call);
    else if (!call->ended && call->accepted)
        report_accepted(call);
}

static void call_send(struct client_call *call) {
    struct client *client = call->client;
    struct envelope *envelope = &call->envelope;
    assert(call->queued && !call->ended);
    if (!call->was_sent && envelope->closes && !client->options.forgetful)
        known_sessions_closed(&client->sessions, envelope->session, call->number);
    if (!call->was_sent && envelope->may_continue && known_sessions_has(&client->sessions, envelope->session))
        envelope_flip_continues(envelope);
    DL_DELETE(queue_of(call)->calls, call);
    call->queued = false;
    call->was_sent = true;
    call->sends++;
    struct message message = {.topic = queue_of(call)->topic,
                              .key = envelope->session,
                              .key_len = envelope->session ? strlen(envelope->session) : 0,
                              .value = envelope->value.data,
                              .value_len = envelope->value.len};
    client_send_marked(client, message, call, on_delivered, call);
}

static void send_queued(struct client *client) {
    for (struct send_queue *queue = client->queues; queue < client->queues + QUEUE_COUNT; queue++) {
        while (!client->closed && !client->inbox_stale && queue->calls && !queue->paused) {
            struct error err;
            int writable = inbox_prepare(client->inbox, queue->topic, false, &err);
            int readable = inbox_prepare(client->inbox, queue->calls->envelope.reply_topic, true, &err);
            if (writable < 0 || readable < 0) {
                call_end(queue->calls, NULL, &err);
                continue;
            }
            if (!writable || !readable)
                break;
            queue->blocked_ms = 0;
            call_send(queue->calls);
        }
    }
}

static void on_soon(uv_timer_t *soon) {
    send_queued(soon->data);
}

void client_notice(struct client *client, bool *noticed, const char *reason) {
    bool first = !*noticed;
    *noticed = true;
    if (first && client->options.waiting)
        client->options.waiting(client->options.arg, reason);
}

char *client_describe_outage(const struct client *client) {
    scoped_text char *cause = kafka_log_latest();
    return text_format("cannot reach Kafka at %s%s%s%s", client->settings->brokers, cause ? " (" : "",
                       cause ? cause : "", cause ? ")" : "");
}

static bool queue_waits_for(const struct send_queue *queue, const char *topic) {
    return queue->calls && (strcmp(queue->topic, topic) == 0 || strcmp(queue->calls->envelope.reply_topic, topic) == 0);
}

static void queue_blocked(struct client *client, struct send_queue *queue, const char *topic, const struct error *err) {
    bool missing = err->kind == ERROR_GONE;
    bool callers_own = strstr(topic, ".replies.") != NULL;
    bool never_made = missing && callers_own && !client->inbox_replaced;
    int64_t limit_ms = never_made ? OWN_TOPIC_WAIT_MS : client->connected ? INT64_MAX : CONNECT_WAIT_MS;
    scoped_text char *reason =
        missing
            ? text_format("%s (%s)", err->message, callers_own ? "create it first" : "a worker creates it as it starts")
        : err->kind == ERROR_INVALID || client->connected ? text_copy(err->message)
                                                          : client_describe_outage(client);
    queue->paused = true;
    if (err->kind != ERROR_INVALID && queue->blocked_ms < limit_ms && queue->blocked_ms < client->options.wait_ms) {
        if (queue->blocked_ms >= NOTICE_AFTER_MS)
            client_notice(client, &queue->noticed, reason);
        return;
    }
    enum blame blame = callers_own && err->kind != ERROR_TRANSIENT ? BLAME_JOB : missing ? BLAME_WORKERS : BLAME_QUEUE;
    for (uint64_t last = client->last_number; queue_waits_for(queue, topic) && queue->calls->number <= last;)
        call_fail(queue->calls, blame, reason);
}

static void on_looked_up(void *arg, const char *topic, const struct error *err) {
    struct client *client = arg;
    client->connected |= !err || err->kind != ERROR_TRANSIENT;
    for (struct send_queue *queue = client->queues; err && queue < client->queues + QUEUE_COUNT; queue++)
        if (queue_waits_for(queue, topic))
            queue_blocked(client, queue, topic, err);
    send_queued(client);
}

/* Resending a job brings its result again, from the worker's store of results. */
static void on_missed(void *arg) {
    struct client *client = arg;
    client->inbox_stale = !client->settings->embedded;
    for (struct client_call *call = client->calls; call; call = call->hh.next)
        requeue(call);
}

static const void *header_of(const rd_kafka_message_t *record, const char *name, size_t *len) {
    rd_kafka_headers_t *headers;
    const void *value;
    bool absent = rd_kafka_message_headers(record, &headers) || rd_kafka_header_get_last(headers, name, &value, len);
    return absent ? NULL : value;
}

/* False for another client's record. */
static bool read_mark(const struct client *client, const rd_kafka_message_t *record, struct mark *mark) {
    size_t len;
    const void *value = header_of(record, CALL_HEADER, &len);
    if (!value || len <= TOKEN_DIGITS || len >= CALL_TEXT_SIZE || memcmp(value, client->token, TOKEN_DIGITS) != 0)
        return false;
    char text[CALL_TEXT_SIZE] = {0}, *rest;
    memcpy(text, value, len);
    mark->number = strtoull(text + TOKEN_DIGITS + 1, &rest, 10);
    mark->copy = *rest ? (unsigned)strtoul(rest + 1, NULL, 10) : 0;
    return true;
}

/* After an IdConflict, queues the job once more with `continues` flipped. That field is part of a job's hash, and the
 * client that first sent this id may have set it differently. */
static bool reword(struct client_call *call, const json_t *result) {
    if (call->reworded || !call->envelope.may_continue || call->client->options.forgetful ||
        !value_has_text(result, "status", "rejected") ||
        !value_has_text(value_get(result, "error"), "name", "IdConflict") || !envelope_flip_continues(&call->envelope))
        return false;
    call->reworded = true;
    requeue(call);
    return true;
}

static json_t *decode(const rd_kafka_message_t *record, struct error *err) {
    return codec_decode(codec_detect(record->payload, record->len), record->payload, record->len, err);
}

static bool has_hash(const struct client_call *call, const void *hash, size_t len) {
    const char *own = call->envelope.tools_hash;
    return own && strlen(own) == len && memcmp(own, hash, len) == 0;
}

/* Gives a tool call to the other calls that wait for the same job. A callback may end any call, so each search starts
 * from the beginning. */
static void share_tool_call(struct client *client, const rd_kafka_message_t *record, uint64_t addressee) {
    size_t len;
    const void *hash = header_of(record, JOB_HEADER, &len);
    for (uint64_t served = 0; hash;) {
        struct client_call *call = client->calls;
        while (call && (call->number <= served || call->number == addressee || !has_hash(call, hash, len)))
            call = call->hh.next;
        scoped_json json_t *body = call ? decode(record, &(struct error){0}) : NULL;
        if (!call || !value_has_text(body, "type", "tool_call"))
            return;
        served = call->number;
        call->on_reply(call->arg, &(struct client_reply){false, record->payload, record->len, body}, NULL);
    }
}

/* NULL for a call that has ended, and for a probe. */
static struct client_call *find_call(const struct client *client, uint64_t number) {
    struct client_call *call;
    HASH_FIND(hh, client->calls, &number, sizeof number, call);
    return call;
}

/* Whether the result leaves the job's id free, so that another copy of the job may still run. The client accepts such a
 * result only for the last copy that it sent. */
static bool leaves_id_unused(const json_t *result) {
    static const char *const statuses[] = {"rejected", "expired", "unavailable", "session_lost"};
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        if (value_has_text(result, "status", statuses[i]))
            return true;
    return false;
}

static void on_record(void *arg, const rd_kafka_message_t *record) {
    struct client *client = arg;
    struct mark mark = {0};
    if (read_mark(client, record, &mark))
        client_end_silence(client);
    share_tool_call(client, record, mark.number);
    struct client_call *call = find_call(client, mark.number);
    if (call && call->accepted) { /* A reply can arrive before the job's delivery report. */
        report_accepted(call);
        call = find_call(client, mark.number);
    }
    if (!call)
        return;
    struct error err;
    scoped_json json_t *body = decode(record, &err);
    if (!body) {
        error_wrap(&err, "its reply cannot be read");
        err.kind = ERROR_SYSTEM;
        call_end(call, NULL, &err);
        return;
    }
    struct client_reply reply = {value_has_text(body, "type", "result"), record->payload, record->len, body};
    if (!reply.is_result) {
        call->on_reply(call->arg, &reply, NULL);
        return;
    }
    if ((mark.copy != call->copy && leaves_id_unused(body)) || reword(call, body))
        return;
    if (!client->options.forgetful && call->envelope.session && !call->envelope.control &&
        value_get(body, "session_state"))
        known_sessions_seen(&client->sessions, call->envelope.session, call->number);
    call_end(call, &reply, NULL);
}

static void on_impaired(void *arg) {
    ((struct client *)arg)->kafka_impaired = true;
}

static const struct inbox_hooks inbox_hooks = {on_record, on_looked_up, on_missed, on_impaired};

/* A new Kafka client remembers no offset, partition or leader epoch of the old topics. */
static void replace_inbox(struct client *client) {
    struct error err;
    struct inbox *fresh = inbox_open(client->tick.loop, client->settings, &inbox_hooks, client, &err);
    if (!fresh) {
        client_fail_all(client, BLAME_QUEUE, err.message);
        return;
    }
    inbox_close(client->inbox);
    client->inbox = fresh;
    client->inbox_stale = false;
    client->inbox_replaced = true;
}

static void on_tick(uv_timer_t *tick) {
    struct client *client = tick->data;
    /* Time in which the loop stood still says nothing about the fleet. */
    int64_t now_ms = clock_steady_ms(), elapsed_ms = now_ms - client->last_tick_ms;
    elapsed_ms = elapsed_ms < 2L * TICK_MS ? elapsed_ms : 2L * TICK_MS;
    client->last_tick_ms = now_ms;
    for (struct send_queue *queue = client->queues; queue < client->queues + QUEUE_COUNT; queue++) {
        queue->blocked_ms += queue->calls ? elapsed_ms : 0;
        queue->paused = false;
    }
    if (client->inbox_stale)
        replace_inbox(client);
    send_queued(client);
    if (!client->closed)
        client_watch_silence(client, elapsed_ms);
}

static struct client_options complete_options(const struct settings *settings, struct client_options options) {
    options.wait_ms = options.wait_ms ? options.wait_ms : CLIENT_DEFAULT_WAIT_MS;
    options.max_jobs = options.max_jobs ? options.max_jobs : 1024;
    options.max_bytes = options.max_bytes ? options.max_bytes : CLIENT_DEFAULT_MAX_BYTES;
    if (settings->embedded) {
        options.max_jobs = MIN(options.max_jobs, CLIENT_EMBEDDED_MAX_JOBS);
        options.max_bytes = MIN(options.max_bytes, CLIENT_EMBEDDED_MAX_BYTES);
    }
    return options;
}

struct client *client_open(uv_loop_t *loop, const struct settings *settings, const struct client_options *options,
                           struct error *err) {
    struct client *client = memory_zeroed(sizeof *client);
    *client = (struct client){.settings = settings, .options = complete_options(settings, *options)};
    client->producer = producer_open(loop, settings, err);
    client->inbox = client->producer ? inbox_open(loop, settings, &inbox_hooks, client, err) : NULL;
    if (!client->inbox) {
        if (client->producer)
            producer_close(client->producer);
        free(client);
        return NULL;
    }
    random_hex(client->token, TOKEN_DIGITS);
    client->queues[QUEUE_JOBS].topic = text_format("%s.jobs", settings->namespaces.items[0]);
    client->queues[QUEUE_CONTROL].topic = text_format("%s.control", settings->namespaces.items[0]);
    uv_timer_init(loop, &client->tick);
    uv_timer_init(loop, &client->soon);
    client->tick.data = client->soon.data = client;
    client->last_tick_ms = clock_steady_ms();
    uv_timer_start(&client->tick, on_tick, TICK_MS, TICK_MS);
    return client;
}

/* Cancels and tool answers get extra room, since the jobs in flight may be waiting for them. */
static bool has_room(const struct client *client, const struct envelope *envelope) {
    size_t jobs = client->options.max_jobs * (envelope->signal ? 2 : 1);
    size_t bytes = client->options.max_bytes + (envelope->signal ? MIB : 0);
    return client->options.unlimited || !client->calls ||
           (HASH_COUNT(client->calls) < jobs && client->bytes + envelope->value.len <= bytes);
}

struct client_call *client_submit(struct client *client, const void *job, size_t len, client_reply_fn *on_reply,
                                  void *arg, struct error *err) {
    struct envelope envelope;
    if (client->closed) {
        error_set(err, ERROR_INVALID, "the client was closed");
        return NULL;
    }
    if (envelope_make(&envelope, client->settings->namespaces.items[0], job, len, err) < 0)
        return NULL;
    if (!has_room(client, &envelope)) {
        envelope_free(&envelope);
        error_set(err, ERROR_FULL, "%u jobs of %zu bytes are in flight, which is the limit", HASH_COUNT(client->calls),
                  client->bytes);
        return NULL;
    }
    struct client_call *call = memory_zeroed(sizeof *call);
    *call = (struct client_call){.client = client,
                                 .number = ++client->last_number,
                                 .envelope = envelope,
                                 .bytes = envelope.value.len,
                                 .on_reply = on_reply,
                                 .arg = arg,
                                 .queued = true};
    client->bytes += call->bytes;
    HASH_ADD(hh, client->calls, number, sizeof call->number, call);
    DL_APPEND(queue_of(call)->calls, call);
    uv_timer_start(&client->soon, on_soon, 0, 0);
    return call;
}

bool client_is_ready(struct client *client) {
    struct error err;
    scoped_text char *replies = text_format("%s.replies", client->settings->namespaces.items[0]);
    int writable = inbox_prepare(client->inbox, client->queues[QUEUE_JOBS].topic, false, &err);
    return inbox_prepare(client->inbox, replies, true, &err) > 0 && writable > 0;
}

bool client_has_unsent(const struct client *client) {
    return client->queues[QUEUE_CONTROL].calls || client->queues[QUEUE_JOBS].calls;
}

static void on_tick_closed(uv_handle_t *tick) {
    struct client *client = tick->data;
    known_sessions_free(&client->sessions);
    for (int i = 0; i < QUEUE_COUNT; i++)
        free(client->queues[i].topic);
    free(client);
}

static void on_soon_closed(uv_handle_t *soon) {
    struct client *client = soon->data;
    uv_close((uv_handle_t *)&client->tick, on_tick_closed);
}

void client_close(struct client *client) {
    if (client->closed)
        return;
    client->closed = true;
    uv_timer_stop(&client->tick);
    uv_close((uv_handle_t *)&client->soon, on_soon_closed);
    client_fail_all(client, BLAME_QUEUE, "the client was closed");
    inbox_close(client->inbox);
    producer_close(client->producer);
}
