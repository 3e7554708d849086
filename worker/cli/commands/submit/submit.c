/* `sandfleet submit` reads jobs from a file, keeps as many in flight as the client allows, and prints their results
 * in input order. Reading pauses while too many results wait for an earlier one. */
#include <inttypes.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/text_file.h"
#include "worker/cli/caller.h"
#include "worker/cli/command.h"
#include "worker/cli/commands/submit/job_file.h"
#include "worker/cli/reorder.h"

#define STEPS_PER_TURN 256
#define WRITE_BYTES (64 * KIB)
#define AT(field) offsetof(struct submit_flags, field)

static const struct reorder_limits waiting_limits = {65536, 8 * MIB, (int64_t)1 << 30};

static struct submit_flags {
    bool events;
    int64_t wait_ms;
} flags;

static const struct setting own_flags[] = {
    {"events", SETTING_FLAG, AT(events), .help = "Also print events, such as live output and tool calls, as they come"},
    CALLER_WAIT_FLAG(AT(wait_ms)),
};

struct submission {
    const char *name;
    struct job_file *file; /* NULL once there is no more to read. */
    struct client *client; /* NULL once finished. */
    /* A place for each job or unreadable line. Its tag is 0 for a result, or the line that its message is about. */
    struct reorder *outcomes;
    uv_idle_t turn;
    struct buffer job; /* Read, and waiting for room in the client. */
    int64_t job_line;
    bool fleet_failed;
    int64_t results, failures;
    struct error failure;
};

struct pending_job {
    struct submission *submission;
    uint64_t place;
    int64_t line;
};

/* Neighbouring lines that failed alike, as all do in an outage, get one message. */
struct error_range {
    int64_t first, last;
    struct buffer text;
};

static void on_turn(uv_idle_t *turn);

static void wake(void *arg) {
    struct submission *submission = arg;
    if (submission->client)
        uv_idle_start(&submission->turn, on_turn);
}

static void print(struct submission *submission, struct buffer *lines) {
    if (lines->len && !submission->failure.kind)
        command_write(STDOUT_FILENO, lines->data, lines->len, &submission->failure);
    buffer_free(lines);
}

static void fail_line(struct submission *submission, uint64_t place, int64_t line, const struct error *err) {
    submission->failures++;
    reorder_fill(submission->outcomes, place, line, err->message, strlen(err->message));
}

static void on_reply(void *arg, const struct client_reply *reply, const struct error *err) {
    struct pending_job *pending = arg;
    struct submission *submission = pending->submission;
    wake(submission);
    if (err) {
        submission->fleet_failed |= err->kind == ERROR_TRANSIENT;
        fail_line(submission, pending->place, pending->line, err);
        free(pending);
    } else if (reply->is_result) {
        submission->results++;
        reorder_fill(submission->outcomes, pending->place, 0, reply->bytes, reply->len);
        free(pending);
    } else if (flags.events) {
        struct buffer line = {0};
        buffer_printf(&line, "%.*s\n", (int)reply->len, (const char *)reply->bytes);
        print(submission, &line);
    }
}

static void print_error_range(const struct submission *submission, struct error_range *error_range) {
    if (error_range->first && error_range->first == error_range->last)
        command_say("%s, line %" PRId64 ": %s", submission->name, error_range->first, error_range->text.data);
    else if (error_range->first)
        command_say("%s, lines %" PRId64 " to %" PRId64 ": %s", submission->name, error_range->first, error_range->last,
                    error_range->text.data);
    buffer_free(&error_range->text);
    error_range->first = 0;
}

static void print_outcomes(struct submission *submission) {
    struct buffer lines = {0};
    struct error_range error_range = {0};
    for (;;) {
        scoped_buffer struct buffer item = {0};
        int64_t line;
        if (reorder_take(submission->outcomes, &line, &item, &submission->failure) <= 0)
            break;
        if (error_range.first && line && strcmp(error_range.text.data, item.data) == 0) {
            error_range.last = line;
            continue;
        }
        print_error_range(submission, &error_range);
        if (line) {
            error_range = (struct error_range){line, line, {0}};
            buffer_append(&error_range.text, item.data, item.len);
        } else {
            buffer_append(&lines, item.data, item.len);
            buffer_append(&lines, "\n", 1);
        }
        if (line || lines.len >= WRITE_BYTES)
            print(submission, &lines);
    }
    print_error_range(submission, &error_range);
    print(submission, &lines);
}

static void stop_reading(struct submission *submission) {
    if (submission->file)
        job_file_close(submission->file);
    submission->file = NULL;
    buffer_free(&submission->job);
}

/* False if it must wait for room. */
static bool send_job(struct submission *submission) {
    struct error err;
    struct pending_job *pending = memory_zeroed(sizeof *pending);
    if (client_submit(submission->client, submission->job.data, submission->job.len, on_reply, pending, &err)) {
        *pending = (struct pending_job){submission, reorder_reserve(submission->outcomes), submission->job_line};
    } else {
        free(pending);
        if (err.kind == ERROR_FULL)
            return false;
        fail_line(submission, reorder_reserve(submission->outcomes), submission->job_line, &err);
    }
    buffer_free(&submission->job);
    return true;
}

/* Moves on by one job. False if it must wait for input or for room. */
static bool step(struct submission *submission) {
    if (!submission->file || reorder_is_full(submission->outcomes))
        return false;
    struct error err;
    enum job_file_step found = submission->job.len
                                   ? JOB_FILE_JOB
                                   : job_file_next(submission->file, &submission->job, &submission->job_line, &err);
    if (found == JOB_FILE_JOB && !submission->fleet_failed)
        return send_job(submission);
    /* Stop once the fleet has failed. Every later batch would wait for the same timeout, and a session's later jobs
     * could run without its earlier ones. */
    if (found == JOB_FILE_JOB)
        error_set(&err, ERROR_TRANSIENT, "this job and all after it were not sent");
    if (found == JOB_FILE_JOB || found == JOB_FILE_ERROR)
        fail_line(submission, reorder_reserve(submission->outcomes), submission->job_line, &err);
    if (found == JOB_FILE_JOB || found == JOB_FILE_END)
        stop_reading(submission);
    return found == JOB_FILE_ERROR;
}

static void on_turn(uv_idle_t *turn) {
    struct submission *submission = turn->data;
    print_outcomes(submission);
    int steps = 0;
    while (steps < STEPS_PER_TURN && !submission->failure.kind && step(submission))
        steps++;
    print_outcomes(submission);
    if (!steps)
        uv_idle_stop(turn);
    if (submission->failure.kind || (!submission->file && reorder_is_empty(submission->outcomes))) {
        struct client *client = submission->client;
        submission->client = NULL;
        stop_reading(submission);
        uv_close((uv_handle_t *)turn, NULL);
        client_close(client);
    }
}

static int exit_status(const struct submission *submission, struct error *err) {
    *err = submission->failure;
    if (err->kind)
        return err->kind == ERROR_GONE ? 128 + SIGPIPE : -1;
    if (!submission->results && !submission->failures)
        command_say("%s holds no jobs", submission->name);
    return submission->failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int submit(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    if (!arguments->count && isatty(STDIN_FILENO)) {
        command_say("submit needs a file of jobs, or - for stdin; see --help");
        return EXIT_USAGE;
    }
    const char *path = arguments->count ? arguments->items[0] : "-";
    struct submission submission = {.name = text_file_name(path)};
    scoped_fd int fd = text_file_open(path, err);
    if (fd < 0 ||
        !(submission.client = caller_open(loop, settings, (struct client_options){.wait_ms = flags.wait_ms}, err)))
        return -1;
    submission.file = job_file_open(loop, take_fd(&fd), wake, &submission);
    submission.outcomes = reorder_open(waiting_limits);
    uv_idle_init(loop, &submission.turn);
    submission.turn.data = &submission;
    wake(&submission);
    uv_run(loop, UV_RUN_DEFAULT);
    reorder_close(submission.outcomes);
    return exit_status(&submission, err);
}

struct subcommand submit_command = {
    .name = "submit",
    .brief = "Run a file of jobs and print their results",
    .line = {.command = COMMAND_SUBMIT,
             .usage = "sandfleet submit [options] FILE",
             .summary = "Sends the jobs in FILE (- for stdin): JSON Lines, pretty-printed objects or a JSON array.\n"
                        "Prints their results as JSON Lines, in input order, and names on stderr each line that got\n"
                        "none. Exits 0 if each job got a result, whatever its status, and 1 otherwise.",
             .own = own_flags,
             .own_count = COUNT_OF(own_flags),
             .own_values = &flags,
             .max_arguments = 1},
    .failure_status = EXIT_FAILURE,
    .run = submit,
};
