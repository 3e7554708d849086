/* The calls that list commands and terminals, and signal or resize one. Each is a spawned program, which E2B's clients
 * name by its pid or by a tag that they gave it. */
#include <signal.h>
#include <string.h>

#include "worker/gateway/e2b/routes.h"

#define PID_MAX 4194304 /* Linux gives out none that is higher. */

json_t *e2b_job_without_output(json_t *selected) {
    json_t *job = value_pack("{sssIsI}", "op", "process", "stdout_offset", (json_int_t)PROCESS_PAST_ALL_OUTPUT,
                             "stderr_offset", (json_int_t)PROCESS_PAST_ALL_OUTPUT);
    json_object_update(job, selected);
    return job;
}

json_t *e2b_terminal_of(const json_t *message) {
    const json_t *pty = value_get(message, "pty"), *size = value_get(pty, "size");
    return pty ? value_pack("{sIsI}", "rows", (json_int_t)value_get_int(size, "rows", 24), "columns",
                            (json_int_t)value_get_int(size, "cols", 80))
               : NULL;
}

static void list_programs(struct request *request, e2b_json_fn *on_programs) {
    e2b_submit_for_value(request, value_pack("{ss}", "op", "list_processes"), on_programs);
}

static void find_tag(struct request *request, json_t *programs) {
    for (size_t i = json_array_size(programs); i-- > 0;) {
        const json_t *program = json_array_get(programs, i);
        if (json_equal(value_get(value_get(program, "labels"), "tag"), request->e2b->tag)) {
            scoped_json json_t *selected = value_pack("{sO*}", "pid", value_get(program, "pid"));
            request->e2b->on_selected(request, selected);
            return;
        }
    }
    exchange_fail(request->exchange, 404, "NotFound", "no process has that tag");
}

void e2b_select(struct request *request, const json_t *message, e2b_json_fn *on_selected) {
    const json_t *selector = value_get(message, "process");
    int64_t pid = value_get_int(selector, "pid", -1);
    if (pid >= 1 && pid <= PID_MAX) {
        scoped_json json_t *selected = value_pack("{sI}", "pid", (json_int_t)pid);
        on_selected(request, selected);
    } else if (pid >= 0) {
        exchange_fail(request->exchange, 404, "NotFound", "no process has that pid");
    } else if (value_get_text(selector, "tag")) {
        request->e2b->tag = json_incref(value_get(selector, "tag"));
        request->e2b->on_selected = on_selected;
        list_programs(request, find_tag);
    } else {
        exchange_fail(request->exchange, 400, "BadRequest", "process: needs a pid or a tag");
    }
}

static json_t *describe(const json_t *program) {
    const json_t *labels = value_get(program, "labels");
    const char *env_text = value_get_text(labels, "envs");
    json_t *env = env_text ? codec_decode(ENCODING_JSON, env_text, strlen(env_text), &(struct error){0}) : NULL;
    json_t *arguments = json_copy(value_get(program, "argv"));
    json_array_remove(arguments, 0);
    return value_pack("{sO*sO* s{sO*so*so*sO*}}", "pid", value_get(program, "pid"), "tag", value_get(labels, "tag"),
                      "config", "cmd", json_array_get(value_get(program, "argv"), 0), "args", arguments, "envs", env,
                      "cwd", value_get(labels, "cwd"));
}

static void answer_list(struct request *request, json_t *programs) {
    json_t *processes = must(json_array()), *program;
    size_t i;
    json_array_foreach (programs, i, program)
        if (value_get_flag(program, "running") && !value_get(program, "watch"))
            json_array_append_new(processes, describe(program));
    e2b_answer(request, value_pack("{so}", "processes", processes));
}

static void list(struct request *request, json_t *message) {
    list_programs(request, answer_list);
}

void e2b_route_list_processes(struct request *request) {
    e2b_read(request, list);
}

bool e2b_refuse_ended(struct request *request, const struct client_reply *result) {
    if (!json_is_false(value_get(value_get(result->body, "value"), "running")))
        return e2b_refuse_failure(request, result);
    exchange_fail(request->exchange, 404, "NotFound", "the process has ended");
    return true;
}

static void on_acted(struct request *request, const struct client_reply *result) {
    if (!e2b_refuse_ended(request, result))
        e2b_answer(request, must(json_object()));
}

/* Takes the value. */
static void act(struct request *request, json_t *selected, const char *field, json_t *value) {
    json_t *job = e2b_job_without_output(selected);
    json_object_set_new(job, field, value);
    e2b_submit(request, job, on_acted);
}

static void send_signal(struct request *request, json_t *selected) {
    int64_t number = value_has_text(request->kept, "signal", "SIGNAL_SIGKILL") ? SIGKILL
                     : value_has_text(request->kept, "signal", "SIGNAL_SIGTERM")
                         ? SIGTERM
                         : value_get_int(request->kept, "signal", 0);
    if (number == SIGKILL || number == SIGTERM)
        act(request, selected, "signal", json_integer(number));
    else
        exchange_fail(request->exchange, 400, "BadRequest", "signal: must be SIGNAL_SIGKILL or SIGNAL_SIGTERM");
}

static void resize(struct request *request, json_t *selected) {
    act(request, selected, "terminal", e2b_terminal_of(request->kept));
}

static void close_stdin(struct request *request, json_t *selected) {
    act(request, selected, "close_stdin", json_true());
}

static void select_from_message(struct request *request, json_t *message) {
    e2b_select(request, message, request->e2b->on_selected);
}

void e2b_read_and_select(struct request *request, e2b_json_fn *on_selected) {
    request->e2b->on_selected = on_selected;
    e2b_read(request, select_from_message);
}

void e2b_route_signal(struct request *request) {
    e2b_read_and_select(request, send_signal);
}

void e2b_route_resize(struct request *request) {
    e2b_read_and_select(request, resize);
}

void e2b_route_close_stdin(struct request *request) {
    e2b_read_and_select(request, close_stdin);
}
