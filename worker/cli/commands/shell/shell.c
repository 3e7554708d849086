/* `sandfleet shell` spawns a program on a terminal in a session, and joins it to the user's terminal (keyboard.c).
 *
 * One `process` job at a time waits for output. Keystrokes go in jobs of their own, which do not wait for each other
 * because each has its `stdin_offset`. Both sides work by offset, so after any failure the job is simply sent again. */
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/wire/job.h"
#include "worker/cli/caller.h"
#include "worker/cli/command.h"
#include "worker/cli/commands/shell/keyboard.h"
#include "worker/cli/session_flags.h"
#include "worker/cli/terminal.h"

#define EXIT_NO_SHELL 125
#define READ_WAIT_S 20
#define RETRY_MS 200
#define LEAVE_WAIT_MS 5000
#define WRITES_MAX 16
#define WRITE_MAX_BYTES (16 * KIB)
#define INPUT_MAX_BYTES MIB /* While this much waits to be sent, the keyboard is not read. */
#define AT(field) offsetof(struct shell_flags, field)

static struct shell_flags {
    struct session_flags place;
    int64_t wait_ms;
} flags;

static const struct setting own_flags[] = {SESSION_FLAGS(AT(place)), CALLER_WAIT_FLAG(AT(wait_ms))};

struct shell {
    struct client *client; /* NULL once it has ended. */
    const json_t *spawn;   /* The job. Its id is the program's name. */
    struct keyboard keyboard;
    uv_timer_t retry, leave_timeout;
    bool is_running, is_reading, is_stalled, size_is_stale;
    int64_t output_offset;
    struct buffer input;  /* What the guest has not confirmed. */
    int64_t input_offset; /* Of its first byte. */
    int64_t sent_offset;
    int writes;
    int signal; /* Why it is leaving, or 0. */
    int status;
    struct error failure;
};

static void finish(struct shell *shell) {
    struct client *client = shell->client;
    shell->client = NULL;
    if (!client)
        return;
    keyboard_close(&shell->keyboard);
    uv_close((uv_handle_t *)&shell->retry, NULL);
    uv_close((uv_handle_t *)&shell->leave_timeout, NULL);
    client_close(client);
    command_on_stop_end();
}

static void fail(struct shell *shell, const struct error *err) {
    if (shell->client)
        shell->failure = *err;
    finish(shell);
}

/* The message may quote the sandbox. */
static void fail_with_result(struct shell *shell, const json_t *result) {
    size_t len;
    const char *message = value_bytes(value_get(value_get(result, "error"), "message"), &len);
    scoped_buffer struct buffer shown = {0};
    buffer_printf(&shown, "%s: ", value_get_text(result, "status"));
    terminal_text(&shown, message, len, SIZE_MAX);
    struct error err;
    error_set(&err, ERROR_INVALID, "%s", shown.data);
    fail(shell, &err);
}

static void submit(struct shell *shell, const json_t *job, client_reply_fn *on_reply) {
    scoped_buffer struct buffer bytes = {0};
    codec_encode(ENCODING_MSGPACK, job, &bytes);
    struct error err;
    if (shell->client && !client_submit(shell->client, bytes.data, bytes.len, on_reply, shell, &err))
        fail(shell, &err);
}

/* Takes the fields of the `process` job. */
static void act(struct shell *shell, json_t *fields, client_reply_fn *on_reply) {
    scoped_json json_t *job =
        value_pack("{sssOsO*sOsI}", "op", op_name(OP_PROCESS), "session", value_get(shell->spawn, "session"), "user",
                   value_get(shell->spawn, "user"), "process", value_get(shell->spawn, "id"), "stdout_offset",
                   (json_int_t)PROCESS_PAST_ALL_OUTPUT);
    json_object_update_new(job, fields);
    submit(shell, job, on_reply);
}

static void send_due(struct shell *shell);

static void on_retry(uv_timer_t *timer) {
    struct shell *shell = timer->data;
    shell->is_stalled = false;
    shell->sent_offset = shell->input_offset;
    send_due(shell);
}

static bool has_error(const json_t *result, const char *name) {
    return value_has_text(value_get(result, "error"), "name", name);
}

/* The result of a `process` job that worked. Otherwise NULL, and the shell has ended or will try again. */
static const json_t *outcome_of(struct shell *shell, const struct client_reply *reply, const struct error *err) {
    if (!shell->client || shell->signal)
        return NULL;
    if (err) {
        fail(shell, err);
    } else if (value_has_text(reply->body, "status", "ok") || has_error(reply->body, "StdinClosed")) {
        return reply->body;
    } else if (value_has_text(reply->body, "status", "unavailable") || has_error(reply->body, "StdinFull")) {
        if (!shell->is_stalled)
            uv_timer_start(&shell->retry, on_retry, RETRY_MS, 0);
        shell->is_stalled = true;
    } else {
        fail_with_result(shell, reply->body);
    }
    return NULL;
}

static void leave(struct shell *shell, int signal);

static void on_output(void *arg, const struct client_reply *reply, const struct error *err) {
    struct shell *shell = arg;
    shell->is_reading = false;
    const json_t *result = outcome_of(shell, reply, err), *value = value_get(result, "value");
    if (!result)
        return;
    if (value_get_int(value, "stdout_dropped", 0))
        command_say("%" PRId64 " bytes of output came too fast, and were dropped\r",
                    value_get_int(value, "stdout_dropped", 0));
    const json_t *exact = value_get(value_get(result, "stdout_ref"), "data");
    size_t len;
    const char *bytes = value_bytes(exact ? exact : value_get(result, "stdout"), &len);
    shell->output_offset = value_get_int(value, "stdout_offset", shell->output_offset);
    if (command_write(STDOUT_FILENO, bytes, len, &(struct error){0}) < 0) {
        leave(shell, SIGPIPE);
    } else if (!value_get_flag(value, "running") && !value_get_flag(value, "more")) {
        shell->status = (int)(value_get_int(value, "exit_code", EXIT_FAILURE) & UINT8_MAX);
        finish(shell);
    } else {
        send_due(shell);
    }
}

static void on_written(void *arg, const struct client_reply *reply, const struct error *err) {
    struct shell *shell = arg;
    shell->writes--;
    const json_t *result = outcome_of(shell, reply, err);
    if (!result)
        return;
    int64_t taken = value_get_int(value_get(result, "value"), "stdin_offset", 0) - shell->input_offset;
    taken = MAX(0, MIN(taken, (int64_t)shell->input.len));
    buffer_consume(&shell->input, (size_t)taken);
    shell->input_offset += taken;
    shell->sent_offset = MAX(shell->sent_offset, shell->input_offset);
    send_due(shell);
}

static void on_resized(void *arg, const struct client_reply *reply, const struct error *err) {
    struct shell *shell = arg;
    shell->size_is_stale |= !outcome_of(shell, reply, err);
}

static void send_due(struct shell *shell) {
    keyboard_pause(&shell->keyboard, shell->input.len >= INPUT_MAX_BYTES);
    if (shell->is_stalled || shell->signal)
        return;
    if (shell->size_is_stale) {
        shell->size_is_stale = false;
        act(shell, value_pack("{so}", "terminal", keyboard_size()), on_resized);
    }
    for (size_t start; shell->writes < WRITES_MAX &&
                       (start = (size_t)(shell->sent_offset - shell->input_offset)) < shell->input.len;) {
        size_t len = MIN(shell->input.len - start, WRITE_MAX_BYTES);
        shell->writes++;
        act(shell,
            value_pack("{sosI}", "data", value_binary(shell->input.data + start, len), "stdin_offset",
                       (json_int_t)shell->sent_offset),
            on_written);
        shell->sent_offset += (int64_t)len;
    }
    if (!shell->is_reading) {
        shell->is_reading = true;
        act(shell, value_pack("{sIsi}", "stdout_offset", (json_int_t)shell->output_offset, "wait_s", READ_WAIT_S),
            on_output);
    }
}

static void on_hung_up(void *arg, const struct client_reply *reply, const struct error *err) {
    finish(arg);
}

static void hang_up(struct shell *shell) {
    act(shell, value_pack("{si}", "signal", SIGHUP), on_hung_up);
}

static void on_leave_timeout(uv_timer_t *timer) {
    command_say("no worker has answered, so the program may still be running");
    finish(timer->data);
}

static void on_cancelled(void *arg, const struct client_reply *reply, const struct error *err) {}

/* Gives the terminal back to the user at once. After a second signal, the shell ends without waiting for the worker. */
static void leave(struct shell *shell, int signal) {
    if (shell->signal || !shell->client) {
        finish(shell);
        return;
    }
    shell->signal = signal;
    keyboard_close(&shell->keyboard);
    sigaction(SIGHUP, &(struct sigaction){.sa_handler = SIG_IGN}, NULL); /* A terminal that closes may send several. */
    uv_timer_start(&shell->leave_timeout, on_leave_timeout, LEAVE_WAIT_MS, 0);
    if (shell->is_running) {
        hang_up(shell);
        return;
    }
    scoped_json json_t *job = value_pack("{sssOsO*}", "op", op_name(OP_CANCEL), "target", value_get(shell->spawn, "id"),
                                         "user", value_get(shell->spawn, "user"));
    submit(shell, job, on_cancelled);
}

static void on_stop_signal(void *arg) {
    leave(arg, command_stop_signal());
}

static void on_typed(void *arg, const char *bytes, size_t len) {
    struct shell *shell = arg;
    buffer_append(&shell->input, bytes, len);
    send_due(shell);
}

static void on_new_size(void *arg) {
    struct shell *shell = arg;
    shell->size_is_stale = true;
    send_due(shell);
}

static void on_left(void *arg) {
    leave(arg, SIGHUP);
}

static void on_spawned(void *arg, const struct client_reply *reply, const struct error *err) {
    static const struct keyboard_hooks hooks = {on_typed, on_new_size, on_left};
    struct shell *shell = arg;
    if (!shell->client || (reply && !reply->is_result))
        return;
    shell->is_running = !err && value_has_text(reply->body, "status", "ok");
    if (shell->is_running && flags.place.session && value_has_text(reply->body, "session_state", "new"))
        command_say("there was no such session, so this is a new one");
    if (err) {
        fail(shell, err);
    } else if (!shell->is_running && shell->signal) {
        finish(shell);
    } else if (!shell->is_running) {
        fail_with_result(shell, reply->body);
    } else if (shell->signal) {
        hang_up(shell);
    } else if (keyboard_open(&shell->keyboard, shell->retry.loop, &hooks, shell, &shell->failure) < 0) {
        leave(shell, SIGHUP);
    } else {
        scoped_json json_t *size = keyboard_size();
        shell->size_is_stale = !json_equal(size, value_get(shell->spawn, "terminal"));
        send_due(shell);
    }
}

static json_t *make_spawn(const struct text_list *arguments, struct error *err) {
    char id[sizeof "shell-" + 16] = "shell-";
    random_hex(id + strlen(id), 16);
    scoped_json json_t *job = value_pack("{sssssss[s]so}", "id", id, "op", op_name(OP_SPAWN), "session", id, "argv",
                                         "bash", "terminal", keyboard_size());
    scoped_json json_t *env = must(json_object());
    if (flag_set_list(job, "argv", arguments, err) < 0 || session_flags_apply(&flags.place, job, err) < 0 ||
        flag_set_text(env, "TERM", getenv("TERM"), err) < 0)
        return NULL;
    json_object_update(env, value_get(job, "env"));
    json_object_set(job, "env", env);
    return json_incref(job);
}

/* A raw terminal does not return the carriage by itself. */
static void on_waiting(void *arg, const char *reason) {
    command_say("waiting: %s\r", reason);
}

static int run_shell(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    if (!flags.place.session != !settings->brokers)
        return error_set(err, ERROR_INVALID, "%s",
                         settings->brokers ? "name the session with --session"
                                           : "--session needs --brokers, which `sandfleet dev` prints as it starts");
    if (!isatty(STDIN_FILENO))
        return error_set(err, ERROR_INVALID, "stdin is not a terminal; to run a program, use `sandfleet run --exec`");
    scoped_json json_t *spawn = make_spawn(arguments, err);
    session_flags_allow_hosts(&flags.place, settings);
    struct client_options options = {.wait_ms = flags.wait_ms, .waiting = on_waiting};
    struct shell shell = {.spawn = spawn, .client = spawn ? caller_open(loop, settings, options, err) : NULL};
    if (!shell.client)
        return -1;
    uv_timer_init(loop, &shell.retry);
    uv_timer_init(loop, &shell.leave_timeout);
    shell.retry.data = shell.leave_timeout.data = &shell;
    command_on_stop(loop, on_stop_signal, &shell);
    submit(&shell, spawn, on_spawned);
    uv_run(loop, UV_RUN_DEFAULT);
    buffer_free(&shell.input);
    *err = shell.failure;
    return err->kind ? -1 : shell.signal ? 128 + shell.signal : shell.status;
}

struct subcommand shell_command = {
    .name = "shell",
    .brief = "Open a terminal in a session",
    .line = {.command = COMMAND_RUN,
             .usage = "sandfleet shell [options] [--session NAME] [-- PROGRAM ARGUMENT...]",
             .summary = "Runs bash, or that program, on a terminal in the session, beside the session's jobs.\n"
                        "Without brokers, it gets a new sandbox on the embedded stack. Enter ~ . disconnects.\n"
                        "Exits with the program's exit code, or 125 if it could not be started or was lost.",
             .own = own_flags,
             .own_count = COUNT_OF(own_flags),
             .own_values = &flags,
             .max_arguments = 4096},
    .failure_status = EXIT_NO_SHELL,
    .usage_status = EXIT_NO_SHELL,
    .run = run_shell,
};
