/* Turns a transcript's calls into the jobs that run them as the agent program did: in its kind of shell, in the folder
 * that each call had, and not at all if the program refused them. */
#include <string.h>

#include "common/base/memory.h"
#include "worker/replay/import/agents/agent.h"
#include "worker/replay/import/importers.h"

#define TIMEOUT_MAX_S 60 /* The default, which every fleet is likely to allow. */
#define FOLDER_MAX_BYTES 4000
#define FOLDER_FILE "/tmp/.replay-folder"

/* $1 is the command, and $2 a folder that the program has moved the shell to. */
#define IN_LAST_FOLDER                                                                                                 \
    "if [ -n \"$2\" ]; then echo \"$2\" >" FOLDER_FILE "; fi; "                                                        \
    "if [ -s " FOLDER_FILE " ]; then cd -- \"$(<" FOLDER_FILE ")\" 2>/dev/null; fi; "                                  \
    "eval \"set --; $1\" && pwd >" FOLDER_FILE

/* Later steps may need a server that the command starts, so it gets up to 5 s before they run. */
#define IN_BACKGROUND                                                                                                  \
    "(\n%s\n) </dev/null >/dev/null 2>&1 &\n"                                                                          \
    "for _ in {1..50}; do kill -0 $! 2>/dev/null || break; sleep 0.1; done"

struct shaping {
    const struct agent *agent;
    const char *folder;  /* Where the run began, or NULL. */
    json_t *next_folder; /* Where the program has moved the shell to since the last command. */
    json_t *env;
    const char *shell_option;
};

static void leave_out(json_t *step, const char *reason) {
    json_object_del(step, "job");
    json_object_del(step, "edit");
    step_skip(step, reason);
}

static bool is_shell_code(const json_t *job) {
    return value_has_text(job, "language", "bash");
}

static void read_own_command(const struct agent *agent, json_t *step) {
    json_t *code = value_get(value_get(step, "job"), "code");
    struct slice rest = slice_of_value(code), word;
    if (!is_shell_code(value_get(step, "job")) || !slice_next_word(&rest, &word))
        return;
    scoped_text char *name = memory_copy(word.at, word.len);
    bool edits = word_is_in(name, agent->edit_commands);
    if (word_is_in(name, agent->own_commands) || (edits && slice_starts(rest, " view "))) {
        json_object_set_new(step, "tool", json_string(name));
        leave_out(step, "not a code tool");
    } else if (edits) {
        edit_from_code(step, "command", code);
    }
}

/* The function with whose call the line begins, if it is in the list. */
static char *called_function(struct slice line, const char *list) {
    const char *open = slice_find(line, "(");
    scoped_text char *name = open ? memory_copy(line.at, slice_before(line, open).len) : NULL;
    return word_is_in(name, list) ? text_copy(name) : NULL;
}

static void read_own_function(const struct agent *agent, json_t *step) {
    json_t *code = value_get(value_get(step, "job"), "code");
    if (!agent->own_functions || !value_has_text(value_get(step, "job"), "language", "python"))
        return;
    for (struct slice rest = slice_of_value(code), line; slice_next_line(&rest, &line);) {
        scoped_text char *editor = called_function(line, agent->edit_functions);
        if (editor) {
            edit_from_code(step, "cell", code);
            return;
        }
    }
    scoped_text char *viewer = called_function(slice_trim(slice_of_value(code)), agent->own_functions);
    if (viewer) {
        json_object_set_new(step, "tool", json_string(viewer));
        leave_out(step, "not a code tool");
    }
}

static bool is_refused_edit(const json_t *result) {
    return value_get_flag(result, "failed") || value_get_int(result, "exit_code", 0) ||
           value_get_int(value_get(result, "parsed"), "exit_code", 0) ||
           pattern_is_any(slice_trim(slice_of_value(value_get(result, "output"))), agent_edit_refusals);
}

/* The report goes on showing the code that the model wrote. Takes the fields. */
static void replace_code(json_t *step, json_t *fields) {
    json_t *job = value_get(step, "job");
    if (!value_get(step, "code"))
        json_object_set(step, "code", value_get(job, "code"));
    json_object_del(job, "code");
    json_object_del(job, "language");
    json_object_update_new(job, fields);
}

static void start_in_background(json_t *step) {
    json_t *job = value_get(step, "job");
    step_skip(step, "it was still running when it was recorded");
    if (!is_shell_code(job))
        return;
    scoped_text char *code = text_format(IN_BACKGROUND, value_get_text(job, "code"));
    replace_code(step, value_pack("{ssss}", "code", code, "language", "bash"));
}

static void choose_shell(struct shaping *shaping, json_t *step) {
    const struct agent *agent = shaping->agent;
    json_t *job = value_get(step, "job"), *code = value_get(job, "code");
    const char *folder = value_get_text(step, "folder");
    const char *option = value_get_flag(step, "no_login") ? "-c" : shaping->shell_option;
    if (folder && *folder && (is_shell_code(job) || value_get(job, "argv")) &&
        (!shaping->folder || strcmp(folder, shaping->folder) != 0))
        json_object_set(job, "cwd", value_get(step, "folder"));
    if (!is_shell_code(job))
        return;
    if (agent->shell == SHELL_KEEPS_FOLDER) {
        replace_code(step, value_pack("{sss[ssssOs]}", "op", "command", "argv", "bash", option, IN_LAST_FOLDER, "bash",
                                      code, slice_of_value(shaping->next_folder).at));
        json_decrefp(&shaping->next_folder);
    } else if (agent->shell == SHELL_NEW || (folder && *folder)) {
        replace_code(step, value_pack("{sss[ssO]}", "op", "command", "argv", "bash", option, code));
    }
}

static void shape_step(struct shaping *shaping, json_t *step) {
    const struct agent *agent = shaping->agent;
    if (value_get(step, "job") && !value_get(step, "edit")) {
        read_own_command(agent, step);
        read_own_function(agent, step);
    }
    json_t *result = value_get(step, "result");
    if (!value_get(step, "job"))
        return;
    if (value_get_flag(result, "refused") || (value_get(step, "edit") && is_refused_edit(result))) {
        leave_out(step, "the agent's tool refused it");
        return;
    }
    if (value_get(step, "edit")) {
        edit_finish(step, agent->expands_tabs);
    } else if (value_get_flag(result, "running")) {
        start_in_background(step);
    } else if (result && agent->terminal) {
        json_object_set_new(result, "terminal", json_true());
    } else if (json_object_size(result) && agent->hides_errors) {
        json_object_set_new(result, "hides_errors", json_true());
    }
    result = value_get(step, "result");
    json_t *job = value_get(step, "job");
    double timeout_s = json_number_value(value_get(result, "timeout_s"));
    if (timeout_s >= 0.001 && timeout_s < TIMEOUT_MAX_S)
        json_object_set_new(job, "timeout_s", json_real(timeout_s));
    if (shaping->env && !value_get(job, "env"))
        json_object_set(job, "env", shaping->env);
    choose_shell(shaping, step);
    if (value_get(result, "next_folder"))
        shaping->next_folder = json_incref(value_get(result, "next_folder"));
}

/* An answer tells where the shell was after the command, which is where it began unless the command moved it. */
static char *folder_before(const json_t *step) {
    const char *after = value_get_text(value_get(step, "result"), "folder"), *name = after ? strrchr(after, '/') : NULL;
    struct slice code = slice_of_value(value_get(value_get(step, "job"), "code"));
    if (!name)
        return NULL;
    if (!slice_find(code, "cd "))
        return text_copy(after);
    scoped_text char *into = text_format("cd %s", name + 1);
    return name > after && slice_starts(code, into) ? memory_copy(after, (size_t)(name - after)) : NULL;
}

static char *first_folder(const json_t *facts, const json_t *steps) {
    if (slice_of_value(value_get(facts, "folder")).len)
        return text_copy(value_get_text(facts, "folder"));
    json_t *step;
    size_t index;
    json_array_foreach (steps, index, step) {
        if (value_get_text(step, "folder"))
            return text_copy(value_get_text(step, "folder"));
        if (value_get(value_get(step, "result"), "folder"))
            return folder_before(step);
    }
    return NULL;
}

/* Only text can be a variable's value. */
static json_t *variables_of(json_t *env) {
    scoped_json json_t *variables = must(json_object());
    const char *name;
    json_t *value;
    json_object_foreach (env, name, value)
        if (value_is_text(value))
            json_object_set(variables, name, value);
    return json_object_size(variables) ? json_incref(variables) : NULL;
}

static const char *shell_option_of(const struct agent *agent, const json_t *facts) {
    const char *stated = value_get_text(facts, "shell_option");
    if (word_is_in(stated, "-c -lc"))
        return stated;
    return agent->shell_option ? agent->shell_option : "-c";
}

static void drop_notes(json_t *step) {
    if (!value_get(step, "job"))
        json_object_del(step, "result");
    for (const char *const *key =
             (const char *[]){"folder", "next_folder", "timeout_s", "running", "poll", "process", "no_login", NULL};
         *key; key++) {
        json_object_del(step, *key);
        json_object_del(value_get(step, "result"), *key);
    }
}

void agent_shape_run(const struct agent *agent, const json_t *facts, json_t *run) {
    json_t *steps = value_get(run, "steps"), *step;
    scoped_text char *folder = first_folder(facts, steps);
    scoped_json json_t *env = variables_of(value_get(facts, "env"));
    bool on_windows = folder && *folder && folder[1] == ':', runs = false;
    bool usable = folder && *folder == '/' && strlen(folder) <= FOLDER_MAX_BYTES;
    struct shaping shaping = {agent, usable ? folder : NULL, NULL, env, shell_option_of(agent, facts)};
    size_t index;
    json_array_foreach (steps, index, step) {
        if (on_windows && value_get(step, "job"))
            leave_out(step, "it ran on Windows");
        shape_step(&shaping, step);
        drop_notes(step);
        runs |= value_get(step, "job") != NULL;
    }
    json_decref(shaping.next_folder);
    if (runs && agent->startup)
        json_array_insert_new(steps, 0,
                              value_pack("{s{ssss}sb}", "job", "code", agent->startup, "language", "bash", "setup", 1));
    scoped_json json_t *preferred = value_pack("{sO*sO*ss*}", "image", value_get(facts, "image"), "writable",
                                               agent->owns_machine ? json_true() : NULL, "workdir", shaping.folder);
    if (json_object_size(preferred))
        json_object_set(run, "preferred", preferred);
    if (agent->name)
        json_object_set_new(run, "agent", json_string(agent->name));
}
