/* The calls that watch a folder, as a stream or by polling. The events wait in the sandbox, which also remembers how
 * far they have been read, so a watcher can be polled through any gateway. */
#include <string.h>

#include "common/base/random.h"
#include "common/base/text.h"
#include "worker/gateway/e2b/routes.h"

#define NAME_PREFIX "e2b-watch-"
#define WAIT_S 20
#define POLL_MAX_EVENTS 10000 /* Further events wait for the next poll. */

struct watcher {
    json_t *selected; /* The field that names it in a job. */
    int64_t offset;
    json_t *events; /* Those that a poll has gathered. */
    bool has_missed;
};

static void free_watcher(void *state) {
    struct watcher *watcher = state;
    json_decref(watcher->selected);
    json_decref(watcher->events);
    free(watcher);
}

static void open_watcher(struct request *request, const char *name) {
    struct watcher *watcher = request->e2b->state = memory_zeroed(sizeof *watcher);
    request->e2b->free_state = free_watcher;
    *watcher = (struct watcher){.selected = value_pack("{ss}", "process", name), .events = must(json_array())};
}

/* NULL if it has answered. */
static json_t *watch_job(struct request *request, const json_t *message) {
    json_t *job = e2b_file_job_for(request, "watch", "path");
    if (!job)
        return NULL;
    char name[sizeof NAME_PREFIX + 32] = NAME_PREFIX;
    random_hex(name + strlen(NAME_PREFIX), 32);
    open_watcher(request, name);
    json_object_update_new(job,
                           value_pack("{sssbsb}", "process", name, "recursive", value_get_flag(message, "recursive"),
                                      "details", value_get_flag(message, "includeEntry")));
    return job;
}

static json_t *stop_job(const struct watcher *watcher) {
    json_t *job = e2b_job_without_output(watcher->selected);
    json_object_set_new(job, "signal", json_string("TERM"));
    return job;
}

static void read_on(struct request *request, int wait_s, result_fn *on_result) {
    const struct watcher *watcher = request->e2b->state;
    json_t *job =
        value_pack("{sssIsi}", "op", "process", "stdout_offset", (json_int_t)watcher->offset, "wait_s", wait_s);
    json_object_update(job, watcher->selected);
    e2b_submit(request, job, on_result);
}

/* NULL for an overflow, which E2B has no event for. */
static json_t *convert(const json_t *event) {
    static const char *const types[][2] = {{"create", "EVENT_TYPE_CREATE"},
                                           {"write", "EVENT_TYPE_WRITE"},
                                           {"remove", "EVENT_TYPE_REMOVE"},
                                           {"rename", "EVENT_TYPE_RENAME"},
                                           {"chmod", "EVENT_TYPE_CHMOD"}};
    const json_t *entry = value_get(event, "entry");
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (value_has_text(event, "event", types[i][0]))
            return value_pack("{ss*ssso*}", "name", value_get_text(event, "path"), "type", types[i][1], "entry",
                              entry ? e2b_entry(entry) : NULL);
    return NULL;
}

/* Appends the events of a read, and moves past them. False if some were missed. */
static bool take_events(struct watcher *watcher, const json_t *result) {
    const json_t *value = value_get(result, "value");
    bool complete = !value_get_int(value, "stdout_dropped", 0);
    watcher->offset = value_get_int(value, "stdout_offset", watcher->offset);
    for (const char *line = value_get_text(result, "stdout"), *end; line && (end = strchr(line, '\n'));
         line = end + 1) {
        scoped_json json_t *event = codec_decode(ENCODING_JSON, line, (size_t)(end - line), &(struct error){0});
        complete &= json_array_append_new(watcher->events, convert(event)) == 0;
    }
    return complete;
}

static void fail_for_missed_events(struct request *request) {
    exchange_fail(request->exchange, 500, "EventsMissed",
                  "the watcher has missed events: they came too fast, or the folder has too many folders");
}

static result_fn on_streamed;

static void read_for_stream(struct request *request) {
    read_on(request, WAIT_S, on_streamed);
}

static void on_streamed(struct request *request, const struct client_reply *result) {
    struct watcher *watcher = request->e2b->state;
    const json_t *value = value_get(result->body, "value");
    if (e2b_refuse_failure(request, result))
        return;
    bool complete = take_events(watcher, result->body);
    size_t count;
    json_t *event;
    json_array_foreach (watcher->events, count, event)
        e2b_stream_send(request, value_pack("{sO}", "filesystem", event));
    json_array_clear(watcher->events);
    bool is_over = !value_get_flag(value, "running") && !value_get_flag(value, "more");
    if (!complete) {
        fail_for_missed_events(request);
    } else if (is_over && value_get_flag(value, "timed_out")) {
        exchange_fail(request->exchange, 504, "Timeout", "the call's timeout has passed");
    } else if (is_over) {
        e2b_stream_end(request);
    } else {
        if (!count)
            e2b_stream_send(request, value_pack("{s{}}", "keepalive"));
        if (!e2b_wait_for_client(request, read_for_stream))
            read_for_stream(request);
    }
}

static void on_stream_started(struct request *request, const struct client_reply *result) {
    if (e2b_refuse_failure(request, result)) {
        request->e2b->on_ended = NULL;
        return;
    }
    request->e2b->patience_ms = (int64_t)E2B_STREAM_PATIENCE_S * 1000;
    e2b_stream_send(request, value_pack("{s{}}", "start"));
    read_for_stream(request);
}

/* It follows the `watch` job on the control topic, so it ends even a watch that has yet to start. */
static void stop_with_stream(struct request *request) {
    e2b_send_and_forget(request, stop_job(request->e2b->state));
}

static void start_stream(struct request *request, json_t *message) {
    json_t *job = watch_job(request, message);
    if (!job)
        return;
    int64_t timeout_ms = e2b_header_number(request, "Connect-Timeout-Ms");
    if (timeout_ms)
        json_object_set_new(job, "kill_after_s", json_real((double)timeout_ms / 1000));
    request->e2b->on_ended = stop_with_stream;
    e2b_submit(request, job, on_stream_started);
}

void e2b_route_watch(struct request *request) {
    if (e2b_needs_stream(request))
        e2b_read(request, start_stream);
}

static void on_created(struct request *request, const struct client_reply *result) {
    const struct watcher *watcher = request->e2b->state;
    if (!e2b_refuse_failure(request, result))
        e2b_answer(request, value_pack("{sO}", "watcherId", value_get(watcher->selected, "process")));
}

static void create(struct request *request, json_t *message) {
    json_t *job = watch_job(request, message);
    if (job)
        e2b_submit(request, job, on_created);
}

void e2b_route_create_watcher(struct request *request) {
    e2b_read(request, create);
}

static void fail_unknown(struct request *request) {
    exchange_fail(request->exchange, 404, "NotFound", "watcherId: there is no such watcher");
}

/* False if it has answered. */
static bool open_named_watcher(struct request *request, const json_t *message) {
    const char *name = value_get_text(message, "watcherId");
    if (name && text_after(name, NAME_PREFIX))
        open_watcher(request, name);
    else
        fail_unknown(request);
    return request->e2b->state;
}

static void answer_poll(struct request *request) {
    const struct watcher *watcher = request->e2b->state;
    exchange_set_error_writer(request->exchange, e2b_write_error);
    if (watcher->has_missed)
        fail_for_missed_events(request);
    else
        e2b_answer(request, value_pack("{sO}", "events", watcher->events));
}

/* The sandbox may already count the gathered events as delivered. If the failure lasts, the next poll reports it. */
static void answer_despite_failure(struct exchange *exchange, int status, const char *name, const char *message) {
    answer_poll(exchange_data(exchange));
}

/* A read from an offset is what tells the sandbox that all before it has been delivered. So a poll ends with a read
 * whose events it leaves out. */
static void on_polled(struct request *request, const struct client_reply *result) {
    struct watcher *watcher = request->e2b->state;
    if (e2b_refuse_failure(request, result))
        return;
    if (watcher->has_missed || !value_get_int(result->body, "stdout_bytes", 0) ||
        json_array_size(watcher->events) >= POLL_MAX_EVENTS) {
        answer_poll(request);
    } else {
        watcher->has_missed = !take_events(watcher, result->body);
        exchange_set_error_writer(request->exchange, answer_despite_failure);
        read_on(request, 0, on_polled);
    }
}

static void on_found(struct request *request, const struct client_reply *result) {
    struct watcher *watcher = request->e2b->state;
    const json_t *value = value_get(result->body, "value");
    if (e2b_refuse_failure(request, result))
        return;
    watcher->offset = value_get_int(value, "read_offset", 0);
    if (value_get(value, "signal") || !value_get(value, "watch"))
        fail_unknown(request);
    else if (watcher->offset == value_get_int(value, "stdout_offset", 0))
        e2b_answer(request, must(json_object()));
    else
        read_on(request, 0, on_polled);
}

static void poll_events(struct request *request, json_t *message) {
    if (open_named_watcher(request, message))
        e2b_submit(request, e2b_job_without_output(((struct watcher *)request->e2b->state)->selected), on_found);
}

void e2b_route_poll_watcher(struct request *request) {
    e2b_read(request, poll_events);
}

static void remove_watcher(struct request *request, json_t *message) {
    if (open_named_watcher(request, message))
        e2b_submit(request, stop_job(request->e2b->state), e2b_answer_nothing);
}

void e2b_route_remove_watcher(struct request *request) {
    e2b_read(request, remove_watcher);
}
