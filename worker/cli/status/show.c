/* Plain `sandfleet status` asks Redis and Kafka about the fleet's workers, sessions and lag, and prints them as
 * tables or as JSON, once or repeatedly. */
#include <inttypes.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/view/census.h"
#include "worker/cli/answer.h"
#include "worker/cli/status/status.h"
#include "worker/cli/terminal.h"

#define CENSUS_TIMEOUT_MS 8000
#define PAGE_SESSIONS 1000
#define CLEAR_SCREEN "\033[H\033[2J"

static json_t *describe_session(const json_t *session, const json_t *workers) {
    const json_t *options = value_get(session, "sandbox"), *owner = value_get(session, "worker");
    bool alive = false;
    for (size_t i = 0; i < json_array_size(workers); i++)
        alive |= json_equal(value_get(json_array_get(workers, i), "id"), owner);
    json_t *shown =
        value_pack("{sOsOsO?sO?sbsO?snsnsO?}", "session", value_get(session, "session"), "state",
                   value_get(session, "state"), "user", value_get(session, "user"), "worker", owner, "worker_alive",
                   alive, "job", value_get(session, "job"), "idle_s", "expires_in_s", "sandbox", options);
    if (value_get(session, "idle_at")) {
        int64_t left_ms = value_get_int(session, "idle_at", 0) - clock_wall_ms();
        int64_t idle_ms = (int64_t)(json_number_value(value_get(options, "idle_timeout_s")) * 1000) - left_ms;
        json_object_set_new(shown, "idle_s", json_integer(idle_ms > 0 ? idle_ms / 1000 : 0));
        json_object_set_new(shown, "expires_in_s", json_integer(left_ms > 0 ? left_ms / 1000 : 0));
    }
    return shown;
}

/* A worker of release 0.1 reports no room. */
static json_t *describe_worker(const json_t *worker) {
    const json_t *room = value_get(worker, "room");
    json_t *shown =
        value_pack("{sOsbsbsO?sn}", "id", value_get(worker, "id"), "draining", value_get_flag(worker, "draining"),
                   "healthy", !value_get_flag(worker, "unhealthy"), "sites", value_get(worker, "sites"), "room");
    static const char *const fields[] = {"running", "free_slots", "waiting", "sandboxes", "free_sandboxes", "free_mb"};
    if (room)
        json_object_set_new(shown, "room", json_object());
    for (size_t i = 0; room && i < COUNT_OF(fields); i++)
        json_object_update_new(value_get(shown, "room"), value_pack("{sO?}", fields[i], value_get(room, fields[i])));
    return shown;
}

static json_t *list_sessions(const struct status_request *request, struct view *view, const char *namespace,
                             const json_t *workers, bool *more, struct error *err) {
    scoped_json json_t *sessions = must(json_array());
    scoped_text char *after = NULL;
    int64_t left = request->flags->limit;
    do {
        struct answer answer = {0};
        struct session_filter filter = {.prefix = request->flags->prefix,
                                        .after = after,
                                        .limit = left < PAGE_SESSIONS ? (int)left : PAGE_SESSIONS};
        view_sessions(view, namespace, &filter, answer_value, &answer);
        scoped_json json_t *page = answer_await(&answer, request->loop, err);
        if (!page)
            return NULL;
        const json_t *listed = value_get(page, "sessions");
        for (size_t i = 0; i < json_array_size(listed); i++, left--)
            json_array_append_new(sessions, describe_session(json_array_get(listed, i), workers));
        text_replace(&after, value_get_text(page, "next"));
    } while (after && left > 0);
    *more = after != NULL;
    return json_incref(sessions);
}

/* What is not known is null, and `errors` says why. */
static json_t *describe_fleet(const struct status_request *request, struct view *view, const json_t *counted) {
    const char *namespace = value_get_text(counted, "namespace");
    json_t *errors = must(json_array()), *sessions = NULL, *workers = NULL, *worker;
    json_array_append(errors, value_get(counted, "kafka_error"));
    json_array_append(errors, value_get(counted, "redis_error"));
    bool more = false;
    if (!value_get(counted, "redis_error")) {
        size_t index;
        workers = must(json_array());
        json_array_foreach (value_get(counted, "workers"), index, worker)
            json_array_append_new(workers, describe_worker(worker));
        struct error err;
        if (!(sessions = list_sessions(request, view, namespace, workers, &more, &err)))
            json_array_append_new(errors, json_string(err.message));
    }
    char now[CLOCK_TEXT_SIZE];
    clock_format(now, clock_wall_ms());
    return value_pack("{si ss ss so? sO? sO? sO? sO? sO? sO? so? sb so}", "v", 1, "namespace", namespace, "time", now,
                      "workers", workers, "demand", value_get(counted, "demand"), "session_count",
                      value_get(counted, "sessions"), "sandbox_count", value_get(counted, "sandboxes"), "lag",
                      value_get(counted, "lag"), "partition_lag", value_get(counted, "partition_lag"), "dead_letters",
                      value_get(counted, "dead_letters"), "sessions", sessions, "more_sessions", more, "errors",
                      errors);
}

static json_t *show_seconds(const json_t *seconds) {
    int64_t s = json_integer_value(seconds);
    if (!seconds)
        return json_null();
    if (s >= 3600)
        return json_sprintf("%" PRId64 "h%02" PRId64 "m", s / 3600, s / 60 % 60);
    return s >= 60 ? json_sprintf("%" PRId64 "m%02" PRId64 "s", s / 60, s % 60) : json_sprintf("%" PRId64 "s", s);
}

/* Takes rows. Nothing if there is only the heading. */
static void print_table(struct buffer *out, json_t *rows) {
    if (json_array_size(rows) > 1) {
        buffer_append(out, "\n", 1);
        terminal_table(out, rows);
    }
    json_decref(rows);
}

static json_t *show_share(const json_t *room, const char *used, const char *unused) {
    int64_t count = value_get_int(room, used, 0);
    return room ? json_sprintf("%" PRId64 "/%" PRId64, count, count + value_get_int(room, unused, 0)) : NULL;
}

static void print_workers(struct buffer *out, const json_t *workers) {
    json_t *rows = value_pack("[[sssssss]]", "WORKER", "STATE", "JOBS", "WAITING", "SANDBOXES", "FREE MB", "SITES");
    const json_t *worker, *site;
    size_t index, number;
    json_array_foreach (workers, index, worker) {
        scoped_buffer struct buffer sites = {0};
        json_array_foreach (value_get(worker, "sites"), number, site)
            buffer_printf(&sites, "%s%s", number ? "," : "", value_is_text(site) ? json_string_value(site) : "?");
        const json_t *room = value_get(worker, "room");
        const char *state = value_get_flag(worker, "draining")  ? "draining"
                            : value_get_flag(worker, "healthy") ? "serving"
                                                                : "unhealthy";
        json_array_append_new(rows, value_pack("[Oso?O?o?O?s?]", value_get(worker, "id"), state,
                                               show_share(room, "running", "free_slots"), value_get(room, "waiting"),
                                               show_share(room, "sandboxes", "free_sandboxes"),
                                               value_get(room, "free_mb"), sites.data));
    }
    print_table(out, rows);
}

static void print_lag(struct buffer *out, const json_t *lags) {
    json_t *rows = value_pack("[[ss]]", "PARTITION", "LAG"), *lag;
    size_t index;
    json_array_foreach (lags, index, lag)
        if (json_integer_value(lag))
            json_array_append_new(rows, value_pack("[IO]", (json_int_t)index, lag));
    print_table(out, rows);
}

static void print_sessions(struct buffer *out, const json_t *sessions) {
    json_t *rows = value_pack("[[sssssss]]", "SESSION", "USER", "STATE", "OWNER", "IDLE", "EXPIRES", "JOB"), *session;
    size_t index;
    json_array_foreach (sessions, index, session) {
        const char *owner = value_get_text(session, "worker");
        json_t *shown =
            owner ? json_sprintf("%s%s", owner, value_get_flag(session, "worker_alive") ? "" : " (gone)") : NULL;
        json_array_append_new(rows,
                              value_pack("[OO?Oo?ooO?]", value_get(session, "session"), value_get(session, "user"),
                                         value_get(session, "state"), shown, show_seconds(value_get(session, "idle_s")),
                                         show_seconds(value_get(session, "expires_in_s")), value_get(session, "job")));
    }
    print_table(out, rows);
}

static void print_fleet(struct buffer *out, const json_t *fleet) {
    const json_t *workers = value_get(fleet, "workers"), *demand = value_get(fleet, "demand");
    scoped_json json_t *rows = value_pack(
        "[[sssssss][Oo?O?O?O?O?o?]]", "NAMESPACE", "WORKERS", "SESSIONS", "SANDBOXES", "LAG", "DEAD LETTERS", "DEMAND",
        value_get(fleet, "namespace"), workers ? json_integer((json_int_t)json_array_size(workers)) : NULL,
        value_get(fleet, "session_count"), value_get(fleet, "sandbox_count"), value_get(fleet, "lag"),
        value_get(fleet, "dead_letters"), demand ? json_sprintf("%.0f%%", json_number_value(demand) * 100) : NULL);
    terminal_table(out, rows);
    size_t index;
    json_t *error;
    json_array_foreach (value_get(fleet, "errors"), index, error) {
        buffer_printf(out, "Not known: ");
        terminal_line(out, json_string_value(error));
    }
    print_workers(out, workers);
    print_lag(out, value_get(fleet, "partition_lag"));
    print_sessions(out, value_get(fleet, "sessions"));
    if (value_get_flag(fleet, "more_sessions"))
        buffer_printf(out, "There are more: raise --limit, or give a --prefix.\n");
}

static void on_counted(void *answer, json_t *namespaces) {
    answer_value(answer, namespaces, NULL);
}

static int show_once(const struct status_request *request, struct census *census, bool again, struct error *err) {
    struct answer answer = {0};
    census_take(census, CENSUS_TIMEOUT_MS, on_counted, &answer);
    scoped_json json_t *namespaces = answer_await(&answer, request->loop, err);
    scoped_buffer struct buffer out = {0};
    if (request->flags->watch && !request->flags->json)
        buffer_printf(&out, "%s", isatty(STDOUT_FILENO) ? CLEAR_SCREEN : again ? "\n" : "");
    scoped_json json_t *fleet = describe_fleet(request, census_view(census), json_array_get(namespaces, 0));
    (request->flags->json ? terminal_json : print_fleet)(&out, fleet);
    return command_write(STDOUT_FILENO, out.data, out.len, err) < 0 ? -1
                                                                    : json_array_size(value_get(fleet, "errors")) > 0;
}

/* Exits at once: there is nothing to clean up, and a query may be several seconds from its end. */
static void on_stop(int number) {
    _exit(EXIT_SUCCESS);
}

int status_show(const struct status_request *request, struct error *err) {
    struct census *census = census_open(request->loop, request->settings, err);
    if (!census)
        return -1;
    if (request->flags->watch) {
        (void)signal(SIGINT, on_stop);
        (void)signal(SIGTERM, on_stop);
    }
    int outcome = show_once(request, census, false, err);
    while (request->flags->watch && outcome >= 0) {
        int64_t pause_ms = request->flags->interval_ms;
        nanosleep(&(struct timespec){pause_ms / 1000, pause_ms % 1000 * 1000000}, NULL);
        uv_run(request->loop, UV_RUN_NOWAIT); /* Updates the loop's clock after the sleep. */
        outcome = show_once(request, census, true, err);
    }
    census_close(census);
    return outcome < 0 && err->kind == ERROR_GONE ? EXIT_SUCCESS : outcome; /* The reader has had enough. */
}
