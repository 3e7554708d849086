/* The program's entry point. It picks the subcommand from the table below, reads its settings, runs it on a new
 * event loop and reports its failure. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/cli/command.h"
#include "worker/cli/embedded.h"

extern struct subcommand run_command, submit_command, shell_command;
extern struct subcommand dev_command, serve_command, mcp_command;
extern struct subcommand record_command, replay_command;
extern struct subcommand worker_command, status_command, doctor_command;

static struct subcommand *const commands[] = {
    &run_command,   &submit_command, &shell_command,  &record_command, &replay_command, &dev_command,
    &serve_command, &mcp_command,    &worker_command, &status_command, &doctor_command,
};

static void print_overview(FILE *out) {
    (void)fprintf(out, "Usage: sandfleet COMMAND [options]\n\n"
                       "Runs the code that AI agents write, in isolated sandboxes that keep their state.\n\n"
                       "Commands:\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        (void)fprintf(out, "  %-9s%s\n", commands[i]->name, commands[i]->brief);
    (void)fprintf(out, "\nOptions:\n  -h, --help     Show this help; after a command, show its options\n"
                       "  -V, --version  Show the version\n");
}

static struct subcommand *find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(commands[i]->name, name) == 0)
            return commands[i];
    return NULL;
}

static int print_help(const struct subcommand *command) {
    scoped_buffer struct buffer help = {0};
    settings_help(&command->line, &help);
    return fputs(help.data, stdout) < 0 || fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int execute(const struct subcommand *command, struct settings *settings) {
    if (!command->service && !settings->log_level_stated)
        settings->log_level = LOG_LEVEL_ERROR;
    log_set_level((enum log_level)settings->log_level);
    embedded_set_failure_status(command->failure_status);
    uv_loop_t loop;
    struct error err;
    int status = uv_loop_init(&loop);
    if (status < 0) {
        error_set(&err, ERROR_SYSTEM, "start the event loop: %s", uv_strerror(status));
    } else {
        status = command->run(settings, &command->line.arguments, &loop, &err);
        command_close_loop(&loop);
    }
    embedded_stop();
    if (status >= 0)
        return status;
    if (command->service && settings->log_level != LOG_LEVEL_OFF)
        log_error("failed", "{ss}", "error", err.message);
    else
        command_say("%s", err.message);
    return command->failure_status;
}

static int start(struct subcommand *command, int argc, char **argv) {
    struct settings settings;
    struct error err;
    int status = settings_read(&settings, &command->line, argc, argv, &err);
    if (status == SETTINGS_HELP) {
        status = print_help(command);
    } else if (status < 0) {
        command_say("%s", err.message);
        status = command->usage_status ? command->usage_status : EXIT_USAGE;
    } else {
        status = execute(command, &settings);
    }
    settings_free(&settings);
    command_line_free(&command->line);
    return status;
}

/* If stdin, stdout or stderr were closed, a socket would take its number and receive our output. */
static void fill_standard_descriptors(void) {
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) // NOLINT(android-cloexec-open)
            abort();
}

int main(int argc, char **argv) {
    fill_standard_descriptors();
    (void)signal(SIGPIPE, SIG_IGN);
    const char *first = argc > 1 ? argv[1] : "";
    if (find(first))
        return start(find(first), argc - 2, argv + 2);
    if (!strcmp(first, "--version") || !strcmp(first, "-V") || !strcmp(first, "version"))
        return puts("sandfleet " SANDFLEET_VERSION) < 0;
    if (!strcmp(first, "--help") || !strcmp(first, "-h") || !strcmp(first, "help")) {
        if (argc > 2 && find(argv[2]))
            return print_help(find(argv[2]));
        print_overview(stdout);
        return EXIT_SUCCESS;
    }
    if (*first == '-')
        command_say("a command must come before its options");
    else if (argc > 1)
        command_say("there is no command \"%.40s\"", first);
    print_overview(stderr);
    return EXIT_USAGE;
}
