/* What replay knows of each agent program: how to recognise its logs, how it runs a command, and what it wraps around
 * the output. table.c holds all of that knowledge, one row for each program. The other files of this folder apply a
 * row to a transcript's steps. No I/O. */
#pragma once

#include "worker/replay/pattern.h"
#include "worker/replay/run.h"

#define AGENT_OUTPUT_FOLDER "/tmp/outputs"

enum shell_rule {
    SHELL_KEPT,         /* One shell lasts the whole run. */
    SHELL_NEW,          /* Each call has a new one. */
    SHELL_KEEPS_FOLDER, /* Each call has a new one, which starts where the last successful one ended. */
};

enum wrapper_place {
    AT_START,
    AFTER_START, /* At the start, but only once an earlier wrapper has been found there. */
    AT_END,
    ANYWHERE,
    WHOLE,
};

enum wrapper_meaning {
    MEANS_NOTHING,
    MEANS_EXIT_CODE,   /* The pattern's number. */
    MEANS_FOLDER,      /* Its text is where the shell was afterwards. */
    MEANS_NEXT_FOLDER, /* Its text is where the program then moved the shell. */
    MEANS_TIMEOUT_S,   /* The command was stopped, after that long if the pattern has a number. */
    MEANS_TIMEOUT_MS,
    MEANS_RUNNING, /* The program answered while the command still ran. Polls name it by the pattern's number. */
    MEANS_REFUSED, /* The call had no effect. */
    MEANS_CUT,     /* Output was left out here. */
};

/* Text that the program adds to a command's output. A row's wrappers are taken off in their order, each once. */
struct wrapper {
    enum wrapper_place place;
    const char *pattern; /* As in pattern.h. */
    enum wrapper_meaning meaning;
    bool is_sign; /* It shows that a log is this program's. */
};

/* Lists of words are separated by spaces. A path leads through a JSON value of the log, as in `payload.cwd`. */
struct agent {
    const char *name;    /* NULL in the row for all other programs. */
    const char *aliases; /* Its names in ATIF. */
    const char *marks;   /* Each is a path that only its logs have, or PATH=PATTERN. */
    const char *tools;   /* Tools that only it has. */
    const char *folder_path, *image_path, *env_path, *shell_option_path;

    enum shell_rule shell;
    const char *shell_option; /* For a new shell, if it is not `-c`. */
    const char *startup;      /* What a kept shell runs first. */
    bool owns_machine;        /* Its commands may write anywhere, so its logs need a writable sandbox. */
    bool terminal;            /* Its commands may have a terminal. */

    const struct wrapper *wrappers;
    bool answers_in_json;  /* It may put the output and the exit code in a JSON object. */
    bool states_exit_code; /* An answer without one is its own message, and the command did not run. */
    bool hides_errors;     /* Code that raised may have an empty answer. */
    const char *polls;     /* Tools that fetch more output of a command that still runs. */
    /* Where it makes a folder with a random name for a command's files. AGENT_OUTPUT_FOLDER stands for each. */
    const char *output_folders;

    const char *const *fences; /* Pairs of texts between which the model writes a command in its message. */
    const char *own_commands;  /* Shell commands that it provides, and that change nothing. */
    const char *edit_commands; /* Those that edit files. */
    const char *own_functions, *edit_functions; /* Likewise, in Python cells. */
    bool expands_tabs;                          /* Its editor turns a file's tabs into spaces. */
};

extern const struct agent agent_table[]; /* Ends with the row for all other programs. */
extern const char *const agent_edit_refusals[];

/* recognise.c. Each returns NULL if no row fits. */
const struct agent *agent_by_name(const char *name);
const struct agent *agent_by_marks(const json_t *value);
const struct agent *agent_by_answer(struct slice answer);
const struct agent *agent_by_steps(const json_t *steps); /* The last row, if no other fits. */
bool agent_tool_polls(const char *tool);
json_t *agent_follow_path(const json_t *value, const char *path); /* A new reference, or NULL. */

/* answers.c. Takes the wrappers off the steps' results, and joins the output of polls to their command's. Besides the
 * fields of run.h, a result may then have `folder`, `next_folder`, `timeout_s`, `running`, `process` and `refused`. */
void agent_unwrap_steps(const struct agent *agent, json_t *steps);
bool agent_has_sign(const struct agent *agent, struct slice answer);

/* jobs.c. Makes the steps of an unwrapped run go as the program ran them, and gives the run its `preferred`. `facts`
 * has the `folder`, `image`, `env` and `shell_option` that the log states. */
void agent_shape_run(const struct agent *agent, const json_t *facts, json_t *run);
