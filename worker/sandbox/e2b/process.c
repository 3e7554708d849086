/* Runs a program in an E2B sandbox through envd, and reports its pid, output and exit. The backend starts the guest
 * and the relay this way. */
#include "common/base/memory.h"
#include "common/wire/connect.h"
#include "worker/sandbox/e2b/e2b.h"

#define MAX_STDERR_BYTES 4096

struct e2b_process {
    struct e2b_site *e2b;
    struct e2b_envd envd;
    struct e2b_call *call; /* NULL once ended. */
    struct buffer in, errors;
    int64_t exit_code;
    struct error rpc_error; /* From the closing frame. Its kind is 0 if there was none. */
    bool in_hooks, detached;
    const struct e2b_process_hooks *hooks;
    void *arg;
};

void e2b_process_detach(struct e2b_process *process) {
    if (!process)
        return;
    e2b_cancel(process->call);
    process->call = NULL;
    process->detached = true;
    if (process->in_hooks)
        return;
    buffer_free(&process->in);
    buffer_free(&process->errors);
    free(process);
}

static void end(struct e2b_process *process, const struct error *failure) {
    struct error why;
    e2b_cancel(process->call);
    process->call = NULL;
    if (process->exit_code != E2B_EXIT_UNKNOWN) {
        struct buffer *errors = &process->errors;
        while (errors->len && errors->data[errors->len - 1] == '\n')
            errors->data[--errors->len] = '\0';
        e2b_quote(&why, process->e2b, &process->envd, errors->len ? errors->data : "no message");
        error_wrap(&why, "exit code %lld", (long long)process->exit_code);
    } else if (process->rpc_error.kind) {
        why = process->rpc_error;
    } else {
        error_set(&why, ERROR_TRANSIENT, "%s", failure ? failure->message : "the stream stopped");
    }
    process->hooks->ended(process->arg, process->exit_code, &why);
}

static void take_event(struct e2b_process *process, const struct e2b_event *event) {
    const struct buffer *bytes = &event->bytes;
    switch (event->kind) {
    case E2B_EVENT_START:
        if (process->hooks->started)
            process->hooks->started(process->arg, event->number);
        break;
    case E2B_EVENT_STDOUT:
        if (process->hooks->output && bytes->len)
            process->hooks->output(process->arg, bytes->data, bytes->len);
        break;
    case E2B_EVENT_STDERR:
        if (bytes->len && process->errors.len < MAX_STDERR_BYTES)
            buffer_append(&process->errors, bytes->data, bytes->len);
        break;
    case E2B_EVENT_END:
        process->exit_code = event->number;
        break;
    case E2B_EVENT_CLOSE:
        if (bytes->len)
            e2b_quote(&process->rpc_error, process->e2b, &process->envd, bytes->data);
        break;
    case E2B_EVENT_OTHER:
        break;
    }
}

static void on_data(void *arg, const char *bytes, size_t len) {
    struct e2b_process *process = arg;
    struct e2b_event event;
    struct error err;
    int found = 0;
    buffer_append(&process->in, bytes, len);
    process->in_hooks = true;
    while (!process->detached && (found = e2b_event_decode(&process->in, &event, &err)) > 0) {
        take_event(process, &event);
        buffer_free(&event.bytes);
    }
    process->in_hooks = false;
    if (process->detached)
        e2b_process_detach(process);
    else if (found < 0)
        end(process, &err);
}

static void on_answered(void *arg, const struct e2b_answer *answer, const struct error *err) {
    struct e2b_process *process = arg;
    process->call = NULL;
    end(process, err);
}

struct e2b_process *e2b_process_start(struct e2b_site *e2b, const struct e2b_envd *envd, const json_t *start,
                                      const struct e2b_process_hooks *hooks, void *arg) {
    struct e2b_process *process = memory_zeroed(sizeof *process);
    *process =
        (struct e2b_process){.e2b = e2b, .envd = *envd, .exit_code = E2B_EXIT_UNKNOWN, .hooks = hooks, .arg = arg};
    scoped_buffer struct buffer frame = {0};
    connect_frame_write(&frame, start, false);
    /* With no Connect-Timeout-Ms, which would kill the program. */
    struct e2b_request request = {
        .envd = envd,
        .method = "POST",
        .path = "/process.Process/Start",
        .raw = &frame,
        .content_type = CONNECT_STREAM_TYPE,
        .data = on_data,
    };
    process->call = e2b_send(e2b, &request, on_answered, process);
    return process;
}
