/* `sandfleet run` sends one job, cancels it on a stop signal, and exits as the code did. job.c builds the job from
 * the flags, and output.c prints its replies. */
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/job.h"
#include "worker/cli/caller.h"
#include "worker/cli/command.h"
#include "worker/cli/commands/run/job.h"
#include "worker/cli/commands/run/output.h"

#define EXIT_NOTHING_RAN 125
#define CANCEL_WAIT_MS 5000
#define AT(field) offsetof(struct run_flags, field)

static struct run_flags flags;

static const struct setting own_flags[] = {
    {"code", SETTING_TEXT, AT(code), .help = "The code to run", .letter = 'c', .operand = "CODE"},
    {"language", SETTING_TEXT, AT(language), .letter = 'l', .operand = "NAME",
     .help = "python, bash, r or javascript. By default python, or what the file's name says"},
    {"interpreter", SETTING_TEXT, AT(interpreter), .operand = "NAME",
     .help = "Run the code in this named interpreter of the session"},
    {"timeout", SETTING_DURATION, AT(timeout_ms), .help = "The running time allowed. By default, the worker's (60s)",
     .least = 1},
    {"event", SETTING_TEXT, AT(event), .operand = "JSON|@FILE",
     .help = "Call the code's handler(event, context), and print what it returns as JSON"},
    {"handler", SETTING_TEXT, AT(handler), .help = "The function to call instead of handler", .operand = "NAME"},
    {"stdin", SETTING_TEXT, AT(stdin_file), .help = "The code's standard input; - passes on ours", .operand = "FILE"},
    {"stdin-path", SETTING_TEXT, AT(stdin_path), .operand = "PATH", .help = "Or a file in the sandbox for that"},
    {"exec", SETTING_FLAG, AT(exec), .help = "Run the program that follows --, with no shell, instead of code"},
    SESSION_FLAGS(AT(place)),
    {"collect", SETTING_TEXTS, AT(collect), .operand = "GLOB",
     .help = "Return only the changed files that match; may be repeated. An empty one returns none"},
    {"cpu-timeout", SETTING_DURATION, AT(cpu_timeout_ms), .help = "The processor time allowed", .least = 1},
    {"stream", SETTING_FLAG, AT(stream), .help = "Show output as it comes, as is done anyway on a terminal"},
    {"json", SETTING_FLAG, AT(json), .help = "Print the whole result as one line of JSON"},
    CALLER_WAIT_FLAG(AT(wait_ms)),
};

struct run {
    struct client *client; /* NULL once the job has ended. */
    const char *id;
    uv_timer_t cancel_timer;
    int signal; /* The one that cancelled the job. */
    struct run_output output;
    json_t *result;
    struct buffer line;
    struct error failure;
};

static void finish(struct run *run) {
    struct client *client = run->client;
    run->client = NULL;
    if (client) {
        uv_close((uv_handle_t *)&run->cancel_timer, NULL);
        client_close(client);
        command_on_stop_end();
    }
}

static void give_up(struct run *run) {
    if (run->client)
        error_set(&run->failure, ERROR_TRANSIENT, "no worker has confirmed the cancel; the job may still run");
    finish(run);
}

static void on_cancel_timeout(uv_timer_t *timer) {
    give_up(timer->data);
}

static void on_cancel_reply(void *arg, const struct client_reply *reply, const struct error *err) {}

static void cancel(struct run *run, int signal) {
    scoped_json json_t *job =
        value_pack("{ssssss*}", "op", op_name(OP_CANCEL), "target", run->id, "user", flags.place.user);
    scoped_buffer struct buffer bytes = {0};
    codec_encode(ENCODING_JSON, job, &bytes);
    struct error ignored;
    run->signal = signal;
    client_submit(run->client, bytes.data, bytes.len, on_cancel_reply, run, &ignored);
    uv_timer_start(&run->cancel_timer, on_cancel_timeout, CANCEL_WAIT_MS, 0);
}

static void on_stop_signal(void *arg) {
    struct run *run = arg;
    if (run->signal)
        give_up(run);
    else if (run->client)
        cancel(run, command_stop_signal());
}

static void on_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct run *run = arg;
    if (!run->client)
        return;
    if (err) {
        run->failure = *err;
    } else if (reply->is_result) {
        run->result = json_incref(reply->body);
        buffer_append(&run->line, reply->bytes, reply->len);
        buffer_append(&run->line, "\n", 1);
    } else {
        run_output_event(&run->output, reply->body);
        if (run->output.failure.kind && !run->signal) /* Nobody is reading. */
            cancel(run, SIGPIPE);
        return;
    }
    finish(run);
}

static int report(struct run *run, struct error *err) {
    if (run->result && flags.json)
        command_write(STDOUT_FILENO, run->line.data, run->line.len, &run->output.failure);
    else if (run->result)
        run_output_result(&run->output, run->result);
    *err = run->output.failure.kind ? run->output.failure : run->failure;
    if (err->kind == ERROR_GONE && run->output.failure.kind)
        return 128 + SIGPIPE;
    if (err->kind && !run->signal)
        return -1;
    if (err->kind)
        command_say("%s", err->message);
    if (run->signal && (!run->result || value_has_text(run->result, "status", "cancelled")))
        return 128 + run->signal;
    int64_t code = value_get_int(run->result, "exit_code", EXIT_NOTHING_RAN);
    return code >= 0 && code <= UINT8_MAX ? (int)code : EXIT_FAILURE;
}

static int call(struct run *run, struct settings *settings, const json_t *job, struct error *err) {
    scoped_buffer struct buffer bytes = {0};
    codec_encode(ENCODING_JSON, job, &bytes);
    uv_loop_t *loop = run->output.loop;
    if (!(run->client = caller_open(loop, settings, (struct client_options){.wait_ms = flags.wait_ms}, err)))
        return -1;
    uv_timer_init(loop, &run->cancel_timer);
    run->cancel_timer.data = run;
    command_on_stop(loop, on_stop_signal, run);
    if (!client_submit(run->client, bytes.data, bytes.len, on_reply, run, err)) {
        run->failure = *err;
        finish(run);
    }
    uv_run(loop, UV_RUN_DEFAULT);
    return report(run, err);
}

static int run_one(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    if (flags.place.session && !settings->brokers)
        return error_set(err, ERROR_INVALID,
                         "--session needs --brokers: on the embedded stack a session ends with the command. "
                         "To run several jobs in one, use `sandfleet submit`");
    const char *file = arguments->count ? arguments->items[0] : NULL;
    flags.stream = !flags.json && (flags.stream || isatty(STDOUT_FILENO));
    scoped_json json_t *job = run_job_make(&flags, arguments, err);
    if (!job)
        return -1;
    session_flags_allow_hosts(&flags.place, settings);
    const char *language = value_get_text(job, "language");
    struct run run = {.id = value_get_text(job, "id"),
                      .output = {.loop = loop, .settings = settings, .invoked = flags.event || flags.handler}};
    run.output.value_on_stdout =
        run.output.invoked || run_job_is_inline(&flags, file) || (language && strcasecmp(language, "r") == 0);
    int status = call(&run, settings, job, err);
    run_output_free(&run.output);
    buffer_free(&run.line);
    json_decref(run.result);
    return status;
}

struct subcommand run_command = {
    .name = "run",
    .brief = "Run one piece of code and print its output",
    .line = {.command = COMMAND_RUN,
             .usage = "sandfleet run [options] [-c CODE | FILE | - | --exec -- PROGRAM ARGUMENT...]",
             .summary = "Runs the code in a sandbox and prints its output. With no code given, it comes from the\n"
                        "variable PYTHON_CODE, or else from stdin. Ctrl-C cancels the job.\n"
                        "Exits with the code's own exit code, 124 after a timeout, or 125 if nothing ran.",
             .own = own_flags,
             .own_count = COUNT_OF(own_flags),
             .own_values = &flags,
             .max_arguments = 4096},
    .failure_status = EXIT_NOTHING_RAN,
    .usage_status = EXIT_NOTHING_RAN,
    .run = run_one,
};
