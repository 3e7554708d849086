/* `sandfleet record` checks its flags, has worker/replay/record read the topics, and writes the recording's lines to
 * a file or to stdout. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <zlib.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/cli/command.h"
#include "worker/replay/record/recorder.h"
#include "worker/replay/slice.h"

#define AT(field) offsetof(struct record_flags, field)

static struct record_flags {
    struct record_options options;
    char *since, *until, *output;
} flags;

static const struct setting own_flags[] = {
    {"session", SETTING_TEXTS, AT(options.sessions), .help = "Only this session's jobs", .operand = "NAME"},
    {"since", SETTING_TEXT, AT(since), .operand = "TIME",
     .help = "Only jobs sent from then on: RFC 3339, a date in UTC, or an age such as 90m or 7d"},
    {"until", SETTING_TEXT, AT(until), .help = "Only jobs sent before then", .operand = "TIME"},
    {"output", SETTING_TEXT, AT(output), .letter = 'o', .operand = "FILE",
     .help = "Write here and not to stdout; as gzip if the name ends in .gz"},
    {"wait", SETTING_DURATION, AT(options.wait_ms), "30s", "How long to go on with no word from the brokers",
     .least = 100, .most = 86400000},
};

static int read_time(const char *flag, const char *text, int64_t *wall_ms, struct error *err) {
    if (!text)
        return 0;
    scoped_text char *midnight = text_format("%sT00:00:00Z", text);
    int64_t age_ms;
    if (clock_parse(text, wall_ms) || clock_parse(midnight, wall_ms))
        return 0;
    /* A bare number could as well be seconds since 1970. */
    if (!text[strspn(text, DIGITS ".")] || !duration_parse(text, &age_ms))
        return error_set(err, ERROR_INVALID,
                         "--%s: expected a time such as 2030-01-31T09:00:00Z, 2030-01-31 or 7d, not \"%.80s\"", flag,
                         text);
    *wall_ms = clock_wall_ms() - age_ms;
    return 0;
}

static int check_flags(const struct settings *settings, struct error *err) {
    flags.options.until_ms = INT64_MAX;
    if (read_time("since", flags.since, &flags.options.since_ms, err) < 0 ||
        read_time("until", flags.until, &flags.options.until_ms, err) < 0)
        return -1;
    if (flags.options.since_ms >= flags.options.until_ms)
        return error_set(err, ERROR_INVALID, "--since must be before --until");
    if (!settings->brokers)
        return error_set(err, ERROR_INVALID, "record needs --brokers: the embedded stack keeps no topics");
    return 0;
}

/* The file is its owner's alone, since jobs may carry secrets. */
static int write_lines(struct recorder *recorder, json_t *sessions, struct error *err) {
    bool to_file = flags.output && strcmp(flags.output, "-") != 0;
    const char *name = to_file ? flags.output : "stdout";
    int fd = to_file ? open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600) : dup(STDOUT_FILENO);
    if (fd < 0)
        return error_errno(err, "open %s", name);
    gzFile file = must(gzdopen(fd, slice_ends(slice_of(name), ".gz") ? "wb" : "wbT"));
    int failure = 0;
    for (json_t *line; !failure && (line = recorder_next(recorder)); json_decref(line)) {
        const char *session = value_get_text(value_get(line, "job"), "session");
        scoped_buffer struct buffer text = {0};
        codec_encode(ENCODING_JSON, line, &text);
        buffer_append(&text, "\n", 1);
        failure = gzfwrite(text.data, text.len, 1, file) ? 0 : errno;
        if (flags.options.sessions.count)
            json_object_set_new(sessions, session, json_true());
    }
    if (gzclose(file) == Z_OK && !failure)
        return 0;
    errno = failure ? failure : errno;
    return error_errno(err, "write %s", name);
}

static int report_outcome(struct recorder *recorder, const json_t *sessions) {
    for (size_t i = 0; i < flags.options.sessions.count; i++) {
        if (!json_object_get(sessions, flags.options.sessions.items[i])) {
            command_say("found no job of the session \"%.128s\"", flags.options.sessions.items[i]);
            recorder->gaps++;
        }
    }
    if (recorder->unanswered)
        command_say("jobs that have no result yet: %" PRId64, recorder->unanswered);
    if (recorder->invalid)
        command_say("jobs left out because they broke the protocol: %" PRId64, recorder->invalid);
    command_say("recorded %" PRId64 " job%s", recorder->jobs, recorder->jobs == 1 ? "" : "s");
    return recorder->gaps ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int record(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    struct recorder recorder = {.attachments = {loop, settings, NULL}, .options = &flags.options};
    scoped_json json_t *sessions = must(json_object());
    flags.options.say = command_say;
    bool written = check_flags(settings, err) == 0 && recorder_read(&recorder, err) == 0 &&
                   write_lines(&recorder, sessions, err) == 0;
    return recorder_close(&recorder, err) == 0 && written ? report_outcome(&recorder, sessions) : -1;
}

struct subcommand record_command = {
    .name = "record",
    .brief = "Write a recording of past jobs from the topics",
    .line = {.command = COMMAND_RECORD,
             .usage = "sandfleet record [options]",
             .summary = "Writes JSON Lines of the jobs that the topics still hold, each with its input files, its\n"
                        "result and its tool calls, for `sandfleet replay`. Exits 0 if the recording is whole, 1 if\n"
                        "it lacks something that is named on stderr, and 2 if it could not be made.",
             .own = own_flags,
             .own_count = COUNT_OF(own_flags),
             .own_values = &flags},
    .failure_status = EXIT_USAGE,
    .run = record,
};
