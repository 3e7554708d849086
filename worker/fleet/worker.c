#include "worker/fleet/worker.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/base/backoff.h"
#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/net/kafka/topics.h"
#include "worker/egress/egress.h"
#include "worker/fleet/forward/address.h"
#include "worker/fleet/forward/forwards.h"
#include "worker/fleet/kafka/intake.h"
#include "worker/fleet/metrics/exposition.h"
#include "worker/fleet/metrics/monitor.h"
#include "worker/fleet/redis/connection.h"
#include "worker/fleet/redis/mail.h"
#include "worker/run/run.h"

#define FAST_TICK_MS 5 /* While starting and stopping. */
#define LEAVING_MAX_MS 1000
#define PREPARE_MAX_BACKOFF_MS 2000

enum phase { PHASE_PREPARING, PHASE_JOINING, PHASE_SUBSCRIBING, PHASE_SERVING, PHASE_DRAINING, PHASE_LEAVING };

/* A dependency that must have answered once before the worker joins. */
struct prerequisite {
    struct worker *worker;
    const char *name;
    bool met, asking;
    unsigned failures;
    int64_t ask_at_ms, logged_at_ms;
};

struct worker {
    const struct settings *settings;
    const struct worker_hooks *hooks;
    void *arg;
    char id[WORKER_ID_SIZE];
    enum phase phase;
    int64_t deadline_ms;
    struct error fault;
    uv_timer_t timer;
    struct text_list channels, topics;
    struct prerequisite backends, brokers;
    int64_t redis_logged_at_ms;
    struct fleet_io io;
    struct intake **intakes;
    struct fleet *fleet;
    struct egress *egress;

    /* These are NULL without --listen. */
    struct monitor *monitor;
    struct forwards *forwards;
    char *address;
};

#define FOR_INTAKES(worker, i) for (size_t i = 0; (i) < (worker)->settings->namespaces.count; (i)++)

static void fail(struct worker *worker, const struct error *err) {
    if (!worker->fault.kind)
        worker->fault = *err;
}

static void on_prepared(void *arg, const struct error *err) {
    struct prerequisite *needed = arg;
    struct worker *worker = needed->worker;
    needed->asking = false;
    needed->met = !err;
    if (!err || worker->phase != PHASE_PREPARING)
        return;
    needed->ask_at_ms = clock_steady_ms() + backoff_ms(needed->failures++, PREPARE_MAX_BACKOFF_MS);
    if (err->kind == ERROR_INVALID || worker->settings->embedded)
        fail(worker, err);
    else
        fleet_log_outage(&needed->logged_at_ms, needed->name, err);
}

static bool should_ask(struct prerequisite *needed) {
    if (needed->met || needed->asking || clock_steady_ms() < needed->ask_at_ms)
        return false;
    return needed->asking = true;
}

static void on_redis_up(void *arg) {
    struct worker *worker = arg;
    if (worker->redis_logged_at_ms)
        log_info("dependency_up", "{ss}", "dependency", "redis");
    worker->redis_logged_at_ms = 0;
    if (worker->fleet)
        fleet_tick(worker->fleet);
}

static void on_redis_down(void *arg, const struct error *err) {
    struct worker *worker = arg;
    if (err->kind == ERROR_INVALID && worker->phase < PHASE_SUBSCRIBING) {
        struct error named = *err;
        error_wrap(&named, "--redis");
        fail(worker, &named);
    } else if (!worker->settings->embedded || worker->phase == PHASE_SERVING) {
        fleet_log_outage(&worker->redis_logged_at_ms, "redis", err);
    }
}

static void on_mail(void *arg, const char *channel, struct bytes message) {
    struct worker *worker = arg;
    if (worker->fleet)
        fleet_mail(worker->fleet, channel, message);
}

static void close_io(struct worker *worker) {
    struct fleet_io *io = &worker->io;
    if (worker->monitor)
        monitor_close(worker->monitor);
    if (worker->forwards)
        forwards_close(worker->forwards);
    if (worker->fleet)
        fleet_stop(worker->fleet);
    FOR_INTAKES (worker, i)
        if (worker->intakes[i])
            intake_close(worker->intakes[i]);
    if (io->redis)
        redis_close(io->redis);
    if (io->runner)
        runner_close(io->runner);
    if (io->checkpoints)
        checkpoints_close(io->checkpoints);
    if (io->sandboxes)
        sandboxes_close(io->sandboxes);
    if (worker->egress)
        egress_close(worker->egress);
    if (io->producer)
        producer_close(io->producer);
    if (io->audit)
        producer_close(io->audit);
    if (io->store)
        store_close(io->store);
    if (worker->fleet)
        fleet_close(worker->fleet);
}

static void worker_free(struct worker *worker) {
    text_list_free(&worker->channels);
    text_list_free(&worker->topics);
    free((void *)worker->intakes);
    free(worker->address);
    free(worker);
}

static void on_timer_closed(uv_handle_t *timer) {
    struct worker *worker = timer->data;
    log_info("stopped", "{ss}", "worker", worker->id);
    worker->hooks->stopped(worker->arg, worker->fault.kind ? &worker->fault : NULL);
    worker_free(worker);
}

static bool all_intakes(const struct worker *worker, bool (*holds)(const struct intake *)) {
    FOR_INTAKES (worker, i)
        if (!holds(worker->intakes[i]))
            return false;
    return true;
}

static const char *why_not_ready(void *arg) {
    const struct worker *worker = arg;
    if (worker->phase >= PHASE_DRAINING)
        return "the worker is stopping";
    const char *lacking = redis_why_not_ready(worker->io.redis);
    if (lacking || (lacking = store_why_not_ready(worker->io.store)))
        return lacking;
    if (!worker->fleet)
        return worker->brokers.met ? "waiting for the backend and its image" : "waiting for Kafka and the topics";
    if (!fleet_has_joined(worker->fleet))
        return "waiting for a lease";
    return all_intakes(worker, intake_is_in_group) ? NULL : "waiting for Kafka's consumer group";
}

static bool has_failed(void *arg) {
    const struct worker *worker = arg;
    return worker->fault.kind;
}

static void write_metrics(void *arg, struct buffer *out) {
    const struct worker *worker = arg;
    if (worker->fleet)
        exposition_write_own(worker->fleet, worker->settings, out);
    if (worker->forwards)
        forwards_write_metrics(worker->forwards, out);
    egress_write_metrics(worker->egress, out);
}

static struct forwards *forwards_of(void *arg) {
    return ((struct worker *)arg)->forwards;
}

static void on_tick(uv_timer_t *timer);

static void enter(struct worker *worker, enum phase phase) {
    worker->phase = phase;
    uv_timer_start(&worker->timer, on_tick, 0, phase == PHASE_SERVING ? FLEET_TICK_MS : FAST_TICK_MS);
}

static void start_up(struct worker *worker) {
    if (worker->phase == PHASE_PREPARING) {
        if (should_ask(&worker->backends))
            sandboxes_prepare(worker->io.sandboxes, on_prepared, &worker->backends);
        if (should_ask(&worker->brokers))
            producer_ensure_topics(worker->io.producer, &worker->topics, on_prepared, &worker->brokers);
        if (worker->backends.met && worker->brokers.met) {
            worker->fleet = fleet_open(&worker->io, worker->id);
            if (worker->monitor)
                worker->forwards = forwards_open(worker->timer.loop, worker->settings, worker->fleet);
            enter(worker, PHASE_JOINING);
        }
    } else if (worker->phase == PHASE_JOINING && fleet_has_joined(worker->fleet)) {
        FOR_INTAKES (worker, i)
            intake_join(worker->intakes[i], fleet_backlog(worker->fleet, i));
        enter(worker, PHASE_SUBSCRIBING);
    } else if (worker->phase == PHASE_SUBSCRIBING && all_intakes(worker, intake_has_joined)) {
        log_info("ready", "{ssssss}", "worker", worker->id, "backend", worker->settings->backend, "version",
                 SANDFLEET_VERSION);
        enter(worker, PHASE_SERVING);
        if (worker->hooks->ready)
            worker->hooks->ready(worker->arg);
    }
}

static void wind_down(struct worker *worker) {
    int64_t left_ms = worker->deadline_ms - clock_steady_ms();
    int64_t reserve_ms = worker->settings->drain_timeout_ms / 4;
    reserve_ms = reserve_ms < LEAVING_MAX_MS ? reserve_ms : LEAVING_MAX_MS;
    if (worker->phase == PHASE_DRAINING) {
        if (worker->fleet && !fleet_is_drained(worker->fleet) && left_ms > reserve_ms * 3 / 2)
            return;
        if (worker->fleet)
            fleet_leave(worker->fleet);
        worker->deadline_ms = clock_steady_ms() + reserve_ms;
        enter(worker, PHASE_LEAVING);
        return;
    }
    /* The lease goes first, with the last offsets, so that the next reader finds the jobs free to adopt. */
    bool left = !worker->fleet || fleet_has_left(worker->fleet);
    FOR_INTAKES (worker, i)
        if (left)
            intake_leave(worker->intakes[i]);
    if (left_ms <= 0 || (left && all_intakes(worker, intake_has_left))) {
        struct error err;
        if (worker->fleet && fleet_report_drain(worker->fleet, &err) < 0)
            fail(worker, &err);
        uv_close((uv_handle_t *)&worker->timer, on_timer_closed);
        close_io(worker);
    }
}

static void on_tick(uv_timer_t *timer) {
    struct worker *worker = timer->data;
    if (worker->fleet) {
        fleet_tick(worker->fleet);
        if (fleet_fault(worker->fleet))
            fail(worker, fleet_fault(worker->fleet));
    }
    FOR_INTAKES (worker, i)
        if (intake_fault(worker->intakes[i]))
            fail(worker, intake_fault(worker->intakes[i]));
    if (worker->fault.kind && worker->phase < PHASE_DRAINING)
        worker_drain(worker);
    if (worker->phase < PHASE_DRAINING)
        start_up(worker);
    else
        wind_down(worker);
}

void worker_drain(struct worker *worker) {
    if (worker->phase >= PHASE_DRAINING) {
        if (worker->phase == PHASE_DRAINING)
            worker->deadline_ms = 0;
        return;
    }
    log_info("draining", "{ss}", "worker", worker->id);
    worker->deadline_ms = clock_steady_ms() + worker->settings->drain_timeout_ms;
    enter(worker, PHASE_DRAINING);
    if (worker->fleet)
        fleet_drain(worker->fleet);
}

/* New at each start, so that a restarted worker inherits no lease. */
static void make_id(char id[WORKER_ID_SIZE]) {
    char host[64] = "", suffix[9];
    gethostname(host, sizeof host - 1);
    for (char *at = host; *at; at++)
        if (!isalnum((unsigned char)*at))
            *at = '-';
    random_hex(suffix, 8);
    (void)snprintf(id, WORKER_ID_SIZE, "%s-%s", host, suffix);
}

static void list_topics(struct worker *worker) {
    FOR_INTAKES (worker, i) {
        for (size_t k = 0; k < TOPIC_SUFFIXES; k++) {
            scoped_text char *topic = text_format("%s.%s", worker->settings->namespaces.items[i], topic_suffixes[k]);
            text_list_add(&worker->topics, topic, strlen(topic));
        }
    }
}

static int open_io(struct worker *worker, uv_loop_t *loop, struct error *err) {
    static const struct redis_hooks hooks = {.up = on_redis_up, .down = on_redis_down, .mail = on_mail};
    const struct settings *settings = worker->settings;
    struct fleet_io *io = &worker->io;
    if (!settings->brokers || !settings->redis)
        return error_set(err, ERROR_INVALID, "a worker needs %s", settings->brokers ? "--redis" : "--brokers");
    if (!(io->redis = redis_open(loop, settings, &worker->channels, &hooks, worker, err)) ||
        !(io->sandboxes = sandboxes_open(loop, settings, err)) || !(io->store = store_open(loop, settings, err)) ||
        !(worker->egress = egress_open(loop, settings, io->sandboxes, err)) ||
        !(io->runner = runner_open(loop, settings, io->store, err)) ||
        !(io->producer = producer_open(loop, settings, err)) ||
        (!settings->embedded && !(io->audit = producer_open_batching(loop, settings, err))))
        return -1;
    store_start_watch(io->store);
    io->checkpoints = checkpoints_open(loop, settings, io->store);
    FOR_INTAKES (worker, i)
        if (!(worker->intakes[i] =
                  intake_open(loop, settings, settings->namespaces.items[i], worker->hooks->read_up_to, err)))
            return -1;
    static const struct monitor_hooks watched = {has_failed, why_not_ready, write_metrics, forwards_of};
    if (!settings->listen)
        return settings->advertise ? error_set(err, ERROR_INVALID, "--advertise needs --listen") : 0;
    if (!(worker->monitor = monitor_open(loop, settings, &watched, worker, err)))
        return -1;
    io->address = worker->address =
        settings->advertise ? text_copy(settings->advertise) : address_to_advertise(monitor_address(worker->monitor));
    return 0;
}

struct worker *worker_start(uv_loop_t *loop, const struct settings *settings, const struct worker_hooks *hooks,
                            void *arg, struct error *err) {
    struct worker *worker = memory_zeroed(sizeof *worker);
    *worker = (struct worker){.settings = settings,
                              .hooks = hooks,
                              .arg = arg,
                              .backends = {.worker = worker, .name = settings->backend},
                              .brokers = {.worker = worker, .name = "kafka", .met = settings->embedded},
                              .io = {.settings = settings},
                              .intakes = (struct intake **)memory_zeroed(settings->namespaces.count * sizeof(void *))};
    make_id(worker->id);
    mail_channels(settings, worker->id, &worker->channels);
    list_topics(worker);
    if (open_io(worker, loop, err) < 0) {
        close_io(worker);
        worker_free(worker);
        return NULL;
    }
    uv_timer_init(loop, &worker->timer);
    worker->timer.data = worker;
    enter(worker, PHASE_PREPARING);
    return worker;
}
