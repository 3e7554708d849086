/* Serves the results of jobs whose callers did not wait, from Redis. Redis learns of a job only when a worker takes
 * it, so until then a ticket in the poll's URL shows that it was sent. A ticket is 12 hexadecimal digits of the time
 * of sending, and 16 of the job's hash. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/wire/digest.h"
#include "common/wire/reply.h"
#include "worker/gateway/request.h"
#include "worker/gateway/scope.h"

#define TIME_DIGITS 12
#define HASH_DIGITS (TICKET_DIGITS - TIME_DIGITS)

void polling_make_ticket(struct request *request, const char *hash) {
    (void)snprintf(request->ticket, sizeof request->ticket, "%0*" PRIx64 "%.*s", TIME_DIGITS,
                   (uint64_t)request->submitted_at_ms, HASH_DIGITS, hash);
}

static int64_t ticket_time_ms(const struct request *request) {
    scoped_text char *digits = memory_copy(request->ticket, TIME_DIGITS);
    return strtoll(digits, NULL, 16);
}

/* The slot for this job's ticket. Sets `owner` to the hash that marks the slot as this job's. */
static struct kept_ticket *ticket_slot(const struct request *request, char owner[17]) {
    scoped_text char *name =
        text_format("%s:%s:%s", request->identity->namespace, request->identity->user, request->id);
    char hash[65];
    digest_sha256_hex(hash, name, strlen(name));
    (void)snprintf(owner, 17, "%s", hash);
    return &request->gateway->tickets[strtoul(hash + 56, NULL, 16) % TICKETS_KEPT];
}

static void send_pending(struct request *request, const char *state) {
    scoped_buffer struct buffer place = {0};
    buffer_printf(&place, "/v1/jobs/");
    httpd_escape(&place, request->id);
    if (*request->ticket)
        buffer_printf(&place, "?ticket=%s", request->ticket);
    scoped_json json_t *body = value_pack("{ssssss}", "id", request->id, "state", state, "poll", place.data);
    exchange_add_header(request->exchange, "Location", place.data);
    request_send(request, 202, body);
}

void polling_answer_later(struct request *request) {
    struct kept_ticket kept;
    memcpy(kept.ticket, request->ticket, sizeof kept.ticket);
    *ticket_slot(request, kept.owner) = kept;
    submission_abandon(&request->submission);
    send_pending(request, "queued");
}

static void send_result(struct request *request, const json_t *result) {
    json_t *caption = value_get(request->kept, "caption");
    struct job job = {.id = request->id,
                      .session = value_get_text(caption, "session"),
                      .meta = value_get(caption, "meta"),
                      .encoding = ENCODING_MSGPACK};
    scoped_buffer struct buffer bytes = {0};
    reply_encode_result(&job, result, &bytes);
    struct error err;
    scoped_json json_t *body = codec_decode(ENCODING_MSGPACK, bytes.data, bytes.len, &err);
    if (!body) {
        exchange_fail(request->exchange, 503, "StoreUnavailable", "the result cannot be read: %s", err.message);
        return;
    }
    scope_reply(request->identity, body, request->id, value_has_text(caption, "op", "history"));
    request_send(request, 200, body);
}

static void on_loaded(void *arg, const struct store_chunk *chunk, const struct error *err) {
    struct request *request = arg;
    struct error why;
    scoped_json json_t *result = err ? NULL : codec_decode(ENCODING_MSGPACK, chunk->bytes, chunk->len, &why);
    if (result)
        send_result(request, result);
    else
        exchange_fail(request->exchange, 503, "StoreUnavailable", "the result cannot be read from --store: %s",
                      (err ? err : &why)->message);
}

static void send_record(struct request *request, json_t *record) {
    request->kept = json_incref(record);
    const char *uri = value_get_text(value_get(record, "result"), "stored");
    if (!uri) {
        send_result(request, value_get(record, "result"));
        return;
    }
    request->download = store_download_open(request->gateway->dispatcher->store, request->identity->namespace, uri, 0);
    store_download_next(request->download, RECORD_MAX_BYTES, on_loaded, request);
}

/* Whether the record is of the job that the ticket was for, and not of another under the same id. */
static bool fits_ticket(const struct request *request, const json_t *record) {
    const char *hash = value_get_text(record, "hash");
    return hash && (!*request->ticket || (strncmp(hash, request->ticket + TIME_DIGITS, HASH_DIGITS) == 0 &&
                                          value_get_int(record, "time", INT64_MAX) >= ticket_time_ms(request)));
}

static void on_job(void *arg, json_t *answer, const struct error *err) {
    struct request *request = arg;
    if (!request_redis_answered(request, err))
        return;
    json_t *job = value_get(answer, "job"), *refusal = value_get(answer, "refusal");
    char owner[17];
    const struct kept_ticket *kept = ticket_slot(request, owner);
    if (!job && !*request->ticket && strcmp(kept->owner, owner) == 0)
        memcpy(request->ticket, kept->ticket, sizeof request->ticket);
    bool taken = fits_ticket(request, job);
    bool awaited =
        taken || (*request->ticket && ticket_time_ms(request) > value_get_int(answer, "forgotten_until", -1) &&
                  clock_wall_ms() - ticket_time_ms(request) < request->gateway->settings->result_ttl_ms);
    if (taken && value_get(job, "result"))
        send_record(request, job);
    else if (!taken && fits_ticket(request, refusal) && value_get(refusal, "result"))
        send_record(request, refusal);
    else if (!awaited)
        exchange_fail(request->exchange, 404, "NotFound", "no job with this id has started, or its result has expired");
    else if (dispatcher_lacks_workers(request->gateway->dispatcher, request->identity->namespace))
        exchange_fail(request->exchange, 503, "NoWorker", "no worker is alive; the job goes on when there is one");
    else
        send_pending(request, taken && value_get_flag(job, "running") ? "running" : "queued");
}

void route_poll(struct request *request) {
    const char *ticket = exchange_query(request->exchange, "ticket");
    if (ticket && (strspn(ticket, "0123456789abcdef") != TICKET_DIGITS || ticket[TICKET_DIGITS])) {
        exchange_fail(request->exchange, 400, "BadRequest", "ticket: must be as the 202 answer gave it");
        return;
    }
    if (!request_needs_redis(request))
        return;
    request->id = text_copy(request->name);
    if (ticket)
        memcpy(request->ticket, ticket, sizeof request->ticket);
    scoped_text char *id = scope_id(request->identity, request->id);
    request->query = view_job(request->gateway->dispatcher->view, request->identity->namespace, id, on_job, request);
}
