/* `sandfleet replay` joins the parts of worker/replay: it reads the files into a plan, opens the journal, plays the
 * batch, writes the reports and chooses the exit status. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "common/base/backend_table.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"
#include "common/wire/policy.h"
#include "worker/cli/caller.h"
#include "worker/cli/command.h"
#include "worker/cli/commands/replay/progress.h"
#include "worker/replay/report/causes.h"
#include "worker/replay/report/report.h"

#define AT(field) offsetof(struct replay_flags, field)
#define FLEET_PARALLEL 16
#define EXIT_DIFFERENT 1
#define EXIT_COULD_NOT_RUN 2

static struct replay_flags {
    struct replay_options options;
    struct text_list tools, runs, patterns;
    char *backend, *image, *against, *tolerance, *junit, *html, *journal;
    int64_t parallel, wait_ms;
    bool json, resume;
} flags;

/* --backend and --image hide the settings, whose variables are the workers' and must not move a replay. */
static const struct setting own_flags[] = {
    {"backend", SETTING_TEXT, AT(backend), .help = "Replay on this kind of sandbox",
     .choices = BACKEND_NAMES_WITH_BARS},
    {"image", SETTING_TEXT, AT(image), .help = "Replay on this image", .operand = "IMAGE"},
    {"against", SETTING_TEXT, AT(against), .operand = "IMAGE",
     .help = "Replay on this image too, and compare the two replays instead of the recording"},
    {"parallel", SETTING_INTEGER, AT(parallel), .letter = 'j', .least = 1, .most = 1000,
     .help = "Runs at once. By default 16, or on the embedded stack one for each processor"},
    {"timeout", SETTING_DURATION, AT(options.timeout_ms), .least = 1,
     .help = "The running time of each step. By default the recorded limit, or else the worker's"},
    {"tool", SETTING_PAIRS, AT(tools), .operand = "NAME=LANGUAGE[:ARGUMENT]",
     .help = "Another tool of a transcript that runs code; or with the language `skip`, one to leave out"},
    {"run", SETTING_TEXTS, AT(runs), .help = "Replay only the runs of this name", .operand = "NAME"},
    {"until", SETTING_INTEGER, AT(options.until), .help = "Stop each run after this step", .least = 1},
    {"keep", SETTING_FLAG, AT(options.keep), .help = "Leave each session open, and print its name. Needs --brokers"},
    {"strict", SETTING_FLAG, AT(options.rules.strict), .help = "Compare text exactly, and error messages too"},
    {"tolerance", SETTING_TEXT, AT(tolerance), .operand = "NUMBER",
     .help = "How far floats may differ, such as 1e-9: relative above 1, and absolute below"},
    {"ignore", SETTING_TEXTS, AT(patterns), .operand = "REGEX",
     .help = "Leave out what this extended regular expression matches in a line"},
    {"ignore-field", SETTING_LIST, AT(options.rules.ignored_fields), .help = "Do not compare these",
     .choices = RULES_FIELDS},
    {"json", SETTING_FLAG, AT(json), .help = "Print the summary as JSON"},
    {"junit", SETTING_TEXT, AT(junit), .help = "Also write JUnit XML", .operand = "FILE"},
    {"html", SETTING_TEXT, AT(html), .help = "Also write a report that needs no other file", .operand = "FILE"},
    {"resume", SETTING_FLAG, AT(resume), .help = "Go on with this batch: replay only runs that failed or did not end"},
    {"journal", SETTING_TEXT, AT(journal), .operand = "FILE",
     .help = "Where to keep outcomes for --resume. By default, under the user's cache directory"},
    CALLER_WAIT_FLAG(AT(wait_ms)),
};

static int read_flags(struct settings *settings, const struct text_list *arguments, struct error *err) {
    struct replay_options *options = &flags.options;
    if (!arguments->count)
        return error_set(err, ERROR_INVALID, "replay needs files or folders, or - for stdin; see --help");
    if (options->keep && !settings->brokers)
        return error_set(err, ERROR_INVALID, "--keep needs --brokers: the embedded stack ends with the command");
    char *end = NULL;
    options->rules.tolerance = flags.tolerance ? strtod(flags.tolerance, &end) : 0;
    if (end && (end == flags.tolerance || *end || !isfinite(options->rules.tolerance) || options->rules.tolerance < 0))
        return error_set(err, ERROR_INVALID, "--tolerance: expected a number such as 1e-9, not \"%.80s\"",
                         flags.tolerance);
    for (size_t i = 0; i < flags.patterns.count; i++)
        if (rules_add_pattern(&options->rules, flags.patterns.items[i], err) < 0)
            return -1;
    options->backend = flags.backend;
    options->image = flags.image;
    options->against = flags.against;
    if (flags.against && !*flags.against)
        return error_set(err, ERROR_INVALID, "--against: expected an image");
    if (flags.against) /* For the embedded stack. */
        text_list_add(&settings->allowed_images, flags.against, strlen(flags.against));
    if (flags.backend)
        text_replace(&settings->backend, flags.backend);
    if (flags.image)
        text_replace(&settings->image, flags.image);
    settings->backend_stated |= flags.backend != NULL;
    settings->image_stated |= flags.image != NULL;
    if (flags.backend && policy_check_default_image(settings, err) < 0)
        return -1;
    if (!flags.parallel)
        flags.parallel = settings->brokers ? FLEET_PARALLEL : sysconf(_SC_NPROCESSORS_ONLN);
    return 0;
}

/* Finds an unwritable report path before the batch runs, without changing an earlier report. */
static int check_writable(const char *path, struct error *err) {
    if (!path || access(path, W_OK) == 0)
        return 0;
    scoped_fd int fd = errno == ENOENT ? open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600) : -1;
    return fd < 0 || unlink(path) < 0 ? error_errno(err, "write %s", path) : 0;
}

static void digest_batch(char digest[65], const struct plan *plan, const struct settings *settings) {
    const struct replay_options *options = &flags.options;
    scoped_buffer struct buffer all = {0};
    buffer_printf(&all, "%s %s %s %s %s %d %d %a %" PRId64 " %" PRId64, plan->digest, settings->namespaces.items[0],
                  settings->brokers ? settings->brokers : "", settings->backend, settings->image, options->keep,
                  options->rules.strict, options->rules.tolerance, options->until, options->timeout_ms);
    for (size_t i = 0; i < flags.patterns.count; i++)
        buffer_printf(&all, "\npattern %s", flags.patterns.items[i]);
    for (size_t i = 0; i < options->rules.ignored_fields.count; i++)
        buffer_printf(&all, "\nfield %s", options->rules.ignored_fields.items[i]);
    if (options->against)
        buffer_printf(&all, "\nagainst %s", options->against);
    digest_sha256_hex(digest, all.data, all.len);
}

/* Writes to stdout if there is no path. It is not an error if the reader has gone. */
static int write_report(const struct batch *batch, const json_t *causes, report_fn *report, const char *path,
                        struct error *err) {
    FILE *out = path ? fopen(path, "we") : stdout;
    if (!out)
        return error_errno(err, "write %s", path);
    report(batch, causes, out);
    bool failed = fflush(out) || ferror(out);
    if ((path && fclose(out)) || (failed && errno != EPIPE))
        return error_errno(err, "write %s", path ? path : "the summary");
    return value_file_check(&batch->journal->outcomes, err);
}

static int report_outcome(const struct batch *batch, struct error *err) {
    const int64_t *steps = batch->totals.steps;
    scoped_json json_t *causes = causes_group(batch);
    if (write_report(batch, causes, flags.json ? report_json : report_text, NULL, err) < 0 ||
        (flags.junit && write_report(batch, causes, report_junit, flags.junit, err) < 0) ||
        (flags.html && write_report(batch, causes, report_html, flags.html, err) < 0))
        return -1;
    if (flags.resume)
        command_say("runs taken from the journal: %" PRId64, batch->totals.resumed);
    if (steps[VERDICT_FAILED] && batch->journal->path)
        command_say("to replay only the runs that failed, run the same command with --resume");
    if (steps[VERDICT_FAILED] || batch->plan->problem_count)
        return EXIT_COULD_NOT_RUN;
    if (!steps[VERDICT_SAME] && !steps[VERDICT_DIFFERENT] && !steps[VERDICT_UNSTABLE])
        return error_set(err, ERROR_INVALID, "no step was compared; --tool names other tools that run code");
    return steps[VERDICT_DIFFERENT] ? EXIT_DIFFERENT : EXIT_SUCCESS;
}

static void on_stop(void *batch) {
    batch_interrupt(batch);
}

static int play(struct batch *batch, struct settings *settings, uv_loop_t *loop, struct error *err) {
    struct client_options options = {.wait_ms = flags.wait_ms, .forgetful = true};
    if (batch->plan->step_count && !(batch->context.client = caller_open(loop, settings, options, err)))
        return -1;
    struct progress progress;
    progress_start(&progress, loop, batch);
    command_on_stop(loop, on_stop, batch);
    int status = batch_play(batch, err);
    command_on_stop_end();
    progress_stop(&progress);
    return status < 0 ? -1 : report_outcome(batch, err);
}

static int replay_plan(struct plan *plan, struct settings *settings, uv_loop_t *loop, struct error *err) {
    char digest[65];
    digest_batch(digest, plan, settings);
    struct journal journal;
    struct batch batch = {.plan = plan,
                          .journal = &journal,
                          .parallel = (size_t)flags.parallel,
                          .context = {.options = &flags.options, .attachments = {loop, settings, NULL}}};
    int status = journal_open(&journal, flags.journal, digest, flags.resume, err);
    if (status == 0)
        status = play(&batch, settings, loop, err);
    journal_close(&journal,
                  batch.players && !batch.totals.runs[VERDICT_FAILED] && (status >= 0 || err->kind == ERROR_INVALID));
    batch_free(&batch);
    return status;
}

static int replay(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    struct plan plan = {0};
    struct plan_options inputs = {arguments, &flags.tools, &flags.runs, command_say};
    bool ready = read_flags(settings, arguments, err) == 0 && check_writable(flags.junit, err) == 0 &&
                 check_writable(flags.html, err) == 0 && plan_read(&plan, &inputs, err) == 0;
    int status = ready ? replay_plan(&plan, settings, loop, err) : -1;
    plan_close(&plan);
    rules_free(&flags.options.rules);
    return status;
}

struct subcommand replay_command = {
    .name = "replay",
    .brief = "Run recorded agent runs again, and show what differs",
    .line = {.command = COMMAND_REPLAY,
             .usage = "sandfleet replay [options] FILE...",
             .summary = "Replays recordings, Jupyter notebooks, transcripts and coding agents' logs, from files,\n"
                        "folders, gzip or - for stdin. Each run gets a fresh session.\n"
                        "Exits 0 if all is the same, 1 if a step differs, and 2 if anything could not be read or run.",
             .own = own_flags,
             .own_count = COUNT_OF(own_flags),
             .own_values = &flags,
             .max_arguments = SIZE_MAX},
    .failure_status = EXIT_COULD_NOT_RUN,
    .run = replay,
};
