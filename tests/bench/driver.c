/* The benchmark's load generator, on the client that libsandfleet wraps. Usage: bench_driver BROKERS NAMESPACE
 *
 * Each line of stdin is an order, in JSON, and gets a line with `seconds`, `answering_s` and `latencies_us`.
 *   job         Its code or argv holds {n}, and must end its output with n + 1 on a line. Each job gets another n.
 *   echoed      The job is a `process` instead, which types a key and must read it back. The output's size so far.
 *   expect      Members that each result must have.
 *   silent      The jobs print nothing, and need only succeed.
 *   sessions    Names, taken in turn. None means sessionless jobs.
 *   count       How many jobs.
 *   in_flight   At most so many at once. Each result sends the next job.
 *   rate        Jobs a second instead, whatever comes back. A latency then runs from when its job was due.
 *   backlog     Says {} once Kafka has all the jobs, and ends the order after this many results.
 *   echo, json  The peer is bench_echo; the jobs are JSON rather than MessagePack.
 * A wrong answer ends the program. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/timerfd.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/client/client.h"
#include "common/wire/codec.h"

#define UNACCEPTED_MAX 10000
#define STALL_MS 120000

struct job_sent {
    struct client_call *call; /* NULL once answered. */
    int64_t due_us, n;
    size_t session;
};

static struct order {
    json_t *body, *latencies;
    struct job_sent *jobs;
    int64_t count, wanted, rate, sent, accepted, answered, started_us, first_us, last_us;
    bool backlog;
} order;
static struct client *client;
static int64_t last_n;

__attribute__((noreturn)) static void fail(const char *what, const char *detail) {
    (void)fprintf(stderr, "bench_driver: %s: %.2000s\n", what, detail);
    _exit(1);
}

static json_t *filled_in(json_t *template, int64_t n) {
    const char *text = json_string_value(template), *mark = text ? strstr(text, "{n}") : NULL;
    return mark ? json_sprintf("%.*s%" PRId64 "%s", (int)(mark - text), text, n, mark + strlen("{n}"))
                : json_incref(template);
}

static json_t *key_for(int64_t n) {
    return json_sprintf("%c", (int)('a' + n % 26));
}

static json_t *job_for(int64_t n, int64_t earlier_jobs) {
    json_t *job = json_copy(value_get(order.body, "job")), *argument;
    json_object_set_new(job, "id", json_sprintf("%d-%" PRId64, getpid(), n));
    if (value_get(order.body, "echoed")) {
        json_object_set_new(job, "stdin", key_for(n));
        json_object_set_new(job, "stdout_offset", json_integer(value_get_int(order.body, "echoed", 0) + earlier_jobs));
    } else if (value_get(job, "argv")) {
        json_t *argv = json_array();
        size_t i;
        json_array_foreach (value_get(job, "argv"), i, argument)
            json_array_append_new(argv, filled_in(argument, n));
        json_object_set_new(job, "argv", argv);
    } else {
        json_object_set_new(job, "code", filled_in(value_get(job, "code"), n));
    }
    return job;
}

static bool is_right(const json_t *result, int64_t n) {
    if (value_get_flag(order.body, "echo")) {
        scoped_json json_t *code = filled_in(value_get(value_get(order.body, "job"), "code"), n);
        return json_equal(value_get(result, "code"), code);
    }
    if (value_get(order.body, "echoed")) {
        scoped_json json_t *key = key_for(n);
        return json_equal(value_get(result, "stdout"), key);
    }
    const char *name, *output = value_get_text(result, "stdout");
    json_t *expected;
    json_object_foreach (value_get(order.body, "expect"), name, expected) {
        if (!json_equal(expected, json_object_get(result, name)))
            return false;
    }
    if (value_get_flag(order.body, "silent"))
        return value_has_text(result, "status", "ok");
    scoped_text char *answer = text_format("%" PRId64 "\n", n + 1);
    const char *last = output && *output ? memrchr(output, '\n', strlen(output) - 1) : NULL;
    return value_has_text(result, "status", "ok") && output && strcmp(last ? last + 1 : output, answer) == 0;
}

static void send_next(size_t session, int64_t due_us);

static void on_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct job_sent *job = arg;
    if (err)
        fail("no answer", err->message);
    if (!reply->is_result)
        return;
    int64_t now_us = clock_steady_us();
    job->call = NULL;
    if (!is_right(reply->body, job->n)) {
        struct buffer text = {0};
        codec_encode(ENCODING_JSON, reply->body, &text);
        fail("wrong answer", text.data);
    }
    order.first_us = order.answered++ ? order.first_us : now_us;
    order.last_us = now_us;
    json_array_append_new(order.latencies, json_integer(now_us - job->due_us));
    size_t stride = (size_t)value_get_int(order.body, "in_flight", 1);
    bool once_each = (size_t)order.count <= json_array_size(value_get(order.body, "sessions"));
    if (!order.rate && !order.backlog)
        send_next(once_each ? (size_t)order.sent : job->session + stride, clock_steady_us());
}

static void on_accepted(void *arg) {
    send_next((size_t)order.sent, clock_steady_us());
    if (++order.accepted == order.count)
        puts("{}");
}

static void send_next(size_t session, int64_t due_us) {
    if (order.sent == order.count)
        return;
    struct job_sent *sent = &order.jobs[order.sent++];
    *sent = (struct job_sent){.due_us = due_us, .n = ++last_n, .session = session};
    scoped_json json_t *job = job_for(sent->n, order.sent - 1);
    const json_t *sessions = value_get(order.body, "sessions");
    if (json_array_size(sessions))
        json_object_set(job, "session", json_array_get(sessions, session % json_array_size(sessions)));
    scoped_buffer struct buffer bytes = {0};
    codec_encode(value_get_flag(order.body, "json") ? ENCODING_JSON : ENCODING_MSGPACK, job, &bytes);
    struct error err;
    if (!(sent->call = client_submit(client, bytes.data, bytes.len, on_reply, sent, &err)))
        fail("not sent", err.message);
    if (order.backlog)
        client_on_accepted(sent->call, on_accepted);
}

/* libuv's timers count whole milliseconds, which would send jobs in bursts. */
static void send_due(int timer) {
    int64_t due_us;
    while ((due_us = order.started_us + order.sent * 1000000 / order.rate) <= clock_steady_us() &&
           order.sent < order.count)
        send_next((size_t)order.sent, due_us);
    struct itimerspec when = {.it_value = {due_us / 1000000, due_us % 1000000 * 1000}};
    timerfd_settime(timer, TFD_TIMER_ABSTIME, order.sent < order.count ? &when : &(struct itimerspec){0}, NULL);
}

static void on_due(uv_poll_t *poll, int status, int events) {
    send_due(*(int *)poll->data);
}

static void carry_out(uv_loop_t *loop, int timer, json_t *body) {
    int64_t count = value_get_int(body, "count", 1);
    order = (struct order){.body = body,
                           .latencies = json_array(),
                           .jobs = memory_zeroed((size_t)count * sizeof *order.jobs),
                           .count = count,
                           .wanted = value_get_int(body, "backlog", count),
                           .backlog = value_get(body, "backlog") != NULL,
                           .rate = value_get_int(body, "rate", 0),
                           .started_us = clock_steady_us()};
    order.last_us = order.started_us;
    if (order.rate)
        send_due(timer);
    for (int64_t i = 0; !order.rate && i < (order.backlog ? UNACCEPTED_MAX : value_get_int(body, "in_flight", 1)); i++)
        send_next((size_t)i, clock_steady_us());
    while (order.answered < order.wanted) {
        uv_run(loop, UV_RUN_ONCE);
        if (clock_steady_us() - order.last_us > STALL_MS * 1000L)
            fail("no answer", "two minutes have passed");
    }
    for (int64_t i = 0; i < order.sent; i++)
        if (order.jobs[i].call)
            client_abandon(order.jobs[i].call);
    free(order.jobs);
    scoped_json json_t *report =
        value_pack("{sfsfso}", "seconds", (double)(order.last_us - order.started_us) / 1e6, "answering_s",
                   (double)(order.last_us - order.first_us) / 1e6, "latencies_us", order.latencies);
    json_dumpf(report, stdout, JSON_COMPACT);
    puts("");
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    log_set_level(LOG_LEVEL_OFF);
    setlinebuf(stdout);
    struct settings settings = {.brokers = argv[1], .namespaces = {&argv[2], 1}};
    struct client_options options = {.wait_ms = STALL_MS, .max_jobs = 2000000, .max_bytes = 1024 * MIB};
    struct error err;
    uv_loop_t *loop = uv_default_loop();
    if (!(client = client_open(loop, &settings, &options, &err)))
        fail("connect", err.message);
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK);
    uv_poll_t poll = {.data = &timer};
    uv_poll_init(loop, &poll, timer);
    uv_poll_start(&poll, UV_READABLE, on_due);
    char *line = NULL;
    for (size_t size = 0; getline(&line, &size, stdin) > 0;) {
        scoped_json json_t *body = codec_decode(ENCODING_JSON, line, strlen(line), &err);
        if (!body)
            fail("bad order", err.message);
        carry_out(loop, timer, body);
    }
    _exit(0);
}
