#include "worker/cli/embedded/stack.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>

#include "common/base/memory.h"
#include "worker/cli/command.h"
#include "worker/cli/embedded/broker.h"
#include "worker/cli/embedded/redis.h"
#include "worker/cli/embedded/scratch.h"
#include "worker/fleet/worker.h"
#include "worker/sandbox/machine_limits.h"

struct stack {
    struct settings *settings;
    int socket;
    struct scratch scratch;
    struct embedded_redis redis;
    uv_poll_t command_watch, redis_watch;
    struct worker *worker;
    bool draining, command_gone;
    struct stack_report report;
};

static void send_report(const struct stack *stack) {
    (void)send(stack->socket, &stack->report, sizeof stack->report, MSG_NOSIGNAL);
}

static int start_broker(struct stack *stack, struct error *err) {
    int port = embedded_broker_start(stack->settings, err);
    if (port < 0)
        return -1;
    (void)snprintf(stack->report.brokers, sizeof stack->report.brokers, "127.0.0.1:%d", port);
    return 0;
}

static void drain(void *arg) {
    struct stack *stack = arg;
    if (stack->worker && !stack->draining)
        worker_drain(stack->worker);
    stack->draining = true;
}

static void on_command_gone(uv_poll_t *watch, int status, int events) {
    struct stack *stack = watch->data;
    uv_poll_stop(watch);
    stack->command_gone = true;
    drain(stack);
}

static void on_redis_output(uv_poll_t *watch, int status, int events) {
    struct stack *stack = watch->data;
    if (embedded_redis_check(&stack->redis, &stack->report.failure) == 0)
        return;
    uv_poll_stop(watch);
    drain(stack);
    worker_drain(stack->worker); /* The second call stops it at once: without Redis it cannot drain. */
}

static void on_ready(void *arg) {
    send_report(arg);
}

static void on_stopped(void *arg, const struct error *err) {
    struct stack *stack = arg;
    stack->worker = NULL;
    if (err && !stack->report.failure.kind)
        stack->report.failure = *err;
    uv_close((uv_handle_t *)&stack->command_watch, NULL);
    uv_close((uv_handle_t *)&stack->redis_watch, NULL);
}

static void watch(struct stack *stack, uv_loop_t *loop, uv_poll_t *handle, int fd, uv_poll_cb callback) {
    uv_poll_init(loop, handle, fd);
    handle->data = stack;
    uv_poll_start(handle, UV_READABLE, callback);
}

static void run_worker(struct stack *stack) {
    static const struct worker_hooks hooks = {
        .ready = on_ready, .stopped = on_stopped, .read_up_to = embedded_broker_keep_from};
    struct settings settings = *stack->settings;
    settings.brokers = stack->report.brokers;
    settings.redis = stack->report.redis;
    settings.run_dir = stack->scratch.path;
    /* That address is the command's. If it has one, it is a gateway, which reaches forwarded ports through the worker.
     */
    static char any_loopback_port[] = "127.0.0.1:0";
    settings.listen = settings.listen ? any_loopback_port : NULL;
    settings.advertise = NULL;
    uv_loop_t loop;
    if (uv_loop_init(&loop) < 0) {
        error_set(&stack->report.failure, ERROR_SYSTEM, "cannot start its event loop");
        return;
    }
    command_on_stop(&loop, drain, stack);
    stack->worker = worker_start(&loop, &settings, &hooks, stack, &stack->report.failure);
    if (stack->worker) {
        watch(stack, &loop, &stack->command_watch, stack->socket, on_command_gone);
        watch(stack, &loop, &stack->redis_watch, stack->redis.output, on_redis_output);
    }
    uv_run(&loop, UV_RUN_DEFAULT);
    command_close_loop(&loop);
}

/* Leaves the terminal's session, so that its signals do not reach us, and lets go of the command's stdin and stdout. */
static void detach(void) {
    setsid();
    scoped_fd int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(null, STDIN_FILENO);
    dup2(null, STDOUT_FILENO);
}

int stack_serve(struct settings *settings, int socket) {
    struct stack stack = {.settings = settings, .socket = socket};
    struct error *failure = &stack.report.failure;
    detach();
    machine_limits_claim_files(settings);
    if (scratch_make(&stack.scratch, failure) == 0 &&
        embedded_redis_start(&stack.redis, stack.scratch.path, failure) == 0 && start_broker(&stack, failure) == 0 &&
        embedded_redis_await(&stack.redis, failure) == 0) {
        (void)snprintf(stack.report.redis, sizeof stack.report.redis, "unix://%s", stack.redis.socket);
        run_worker(&stack);
    }
    embedded_redis_stop(&stack.redis);
    scratch_remove(&stack.scratch);
    if (!failure->kind && !stack.command_gone)
        error_set(failure, ERROR_SYSTEM, "it was told to stop");
    if (failure->kind)
        send_report(&stack);
    return failure->kind ? EXIT_FAILURE : EXIT_SUCCESS;
}
