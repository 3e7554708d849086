/* `sandfleet worker` starts a worker of worker/fleet, turns stop signals into a drain, and exits when the worker has
 * stopped. */
#include "worker/fleet/worker.h"

#include "worker/cli/command.h"
#include "worker/sandbox/machine_limits.h"

struct worker_state {
    struct worker *worker; /* NULL once it has stopped. */
    struct error failure;
};

static void on_stopped(void *arg, const struct error *err) {
    struct worker_state *state = arg;
    state->worker = NULL;
    if (err)
        state->failure = *err;
}

static void on_stop_signal(void *arg) {
    struct worker_state *state = arg;
    if (state->worker)
        worker_drain(state->worker);
}

static int work(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    static const struct worker_hooks hooks = {.stopped = on_stopped};
    static struct worker_state state;
    machine_limits_claim_files(settings);
    command_on_stop(loop, on_stop_signal, &state);
    state.worker = worker_start(loop, settings, &hooks, &state, err);
    bool started = state.worker != NULL;
    uv_run(loop, UV_RUN_DEFAULT);
    if (state.failure.kind)
        *err = state.failure;
    return started && !state.failure.kind ? 0 : -1;
}

struct subcommand worker_command = {
    .name = "worker",
    .brief = "Join the fleet and run jobs from Kafka",
    .line = {.command = COMMAND_WORKER,
             .usage = "sandfleet worker --brokers HOST:PORT --redis URL [options]",
             .summary =
                 "Runs jobs from Kafka until stopped, and logs JSON lines to stderr. SIGTERM or SIGINT drains it\n"
                 "within --drain-timeout, leaving its sessions to other workers; a second signal stops it at once."},
    .failure_status = 1,
    .service = true,
    .run = work,
};
