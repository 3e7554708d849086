#include "worker/cli/status/status.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/cli/caller.h"
#include "worker/cli/terminal.h"

#define AT(field) offsetof(struct status_flags, field)

static struct status_flags flags;

static const struct setting own_flags[] = {
    {"json", SETTING_FLAG, AT(json), .help = "Print JSON Lines instead of tables"},
    {"watch", SETTING_FLAG, AT(watch), .help = "Show the fleet again and again, until stopped", .letter = 'w'},
    {"interval", SETTING_DURATION, AT(interval_ms), "2s", "The pause in --watch", .least = 100},
    {"limit", SETTING_INTEGER, AT(limit), "100", "The most sessions or dead letters to list", .least = 1, .most = 1e5},
    {"prefix", SETTING_TEXT, AT(prefix), .help = "List only the sessions whose names begin so"},
    {"force", SETTING_FLAG, AT(force), .help = "For close: cancel the job that is running, instead of waiting for it"},
    {"job", SETTING_TEXT, AT(job), .help = "For resend: the mended job; - is stdin", .operand = "FILE"},
    {"reply-to", SETTING_TEXT, AT(reply_to), .help = "For resend: another topic for a result", .operand = "TOPIC"},
    CALLER_WAIT_FLAG(AT(wait_ms)),
};

static const struct action {
    const char *name, *needs;
    status_fn *run;
} actions[] = {
    {"close", "a session's name", status_close},
    {"dead", NULL, status_dead},
    {"resend", "a dead letter's PARTITION:OFFSET", status_resend},
};

static status_fn *choose(const struct text_list *arguments, struct error *err) {
    const struct action *action = NULL;
    for (size_t i = 0; arguments->count && i < COUNT_OF(actions); i++)
        action = strcmp(actions[i].name, arguments->items[0]) == 0 ? &actions[i] : action;
    status_fn *run = action ? action->run : status_show;
    if (arguments->count && !action)
        error_set(err, ERROR_INVALID, "status has close, dead and resend, but no \"%.40s\"", arguments->items[0]);
    else if (action && action->needs && arguments->count < 2)
        error_set(err, ERROR_INVALID, "status %s needs %s", action->name, action->needs);
    else if (action && (flags.watch || flags.prefix))
        error_set(err, ERROR_INVALID, "status %s takes neither --watch nor --prefix", action->name);
    else if (run != status_close && flags.force)
        error_set(err, ERROR_INVALID, "--force is for status close");
    else if (run != status_resend && (flags.job || flags.reply_to))
        error_set(err, ERROR_INVALID, "--job and --reply-to are for status resend");
    else
        return run;
    return NULL;
}

static int status(struct settings *settings, const struct text_list *arguments, uv_loop_t *loop, struct error *err) {
    status_fn *run = choose(arguments, err);
    struct status_request request = {settings, loop, &flags, arguments->count > 1 ? arguments->items[1] : NULL};
    int outcome = run ? run(&request, err) : -1;
    uv_run(loop, UV_RUN_DEFAULT);
    if (outcome >= 0)
        return outcome;
    scoped_buffer struct buffer message = {0}; /* It may quote a letter or a name. */
    terminal_text(&message, err->message, strlen(err->message), SIZE_MAX);
    command_say("%s", message.data);
    return run ? EXIT_FAILURE : EXIT_USAGE;
}

struct subcommand status_command = {
    .name = "status",
    .brief = "Show a fleet's workers, sessions, lag and dead letters",
    .line = {.command = COMMAND_STATUS,
             .usage = "sandfleet status [options] [close SESSION | dead [LETTER] | resend LETTER]",
             .summary = "Shows the fleet that --brokers and --redis name, and exits 1 if either does not answer.\n"
                        "`close` ends a session, whoever's it is. `dead` lists the newest dead letters, or shows the\n"
                        "one at PARTITION:OFFSET. `resend` delivers a result that the broker refused, or sends a\n"
                        "mended job in place of a record that could not be read.",
             .own = own_flags,
             .own_count = COUNT_OF(own_flags),
             .own_values = &flags,
             .max_arguments = 2},
    .failure_status = EXIT_FAILURE,
    .run = status,
};
