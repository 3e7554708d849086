#include "worker/replay/play/setup.h"

#include "common/base/memory.h"
#include "worker/replay/slice.h"

/* Under Jupyter pandas shows 20 columns, and sandfleet's kernel shows more. */
#define LIMIT_COLUMNS "__import__('pandas').set_option('display.max_columns', 20)"

/* Things that agents' machines usually have, but an image may lack. `missing` has the messages which show that the
 * recorded machine lacked the thing too. */
static const struct prerequisite {
    const char *use, *missing[2], *command;
} prerequisites[] = {
    /* A default sandbox offers `python` on an image that has only `python3`. A writable one is the image as it is. */
    {"python",
     {"python: command not found", "python: not found"},
     "command -v python || { p=$(command -v python3) && ln -s \"$p\" \"${p%3}\"; }"},
    {"git commit",
     {"Please tell me who you are", "unable to auto-detect email address"},
     "git config user.name || git config --global user.name Replay; "
     "git config user.email || git config --global user.email replay@example.invalid"},
};

static bool rely_on(const json_t *steps, const struct prerequisite *prerequisite) {
    bool relies = false;
    json_t *step;
    size_t index;
    json_array_foreach (steps, index, step) {
        const json_t *job = value_get(step, "job"), *argv = value_get(job, "argv");
        struct slice output = slice_of_value(value_get(value_get(step, "result"), "output"));
        if (slice_find(output, prerequisite->missing[0]) || slice_find(output, prerequisite->missing[1]))
            return false;
        if (value_get(step, "edit"))
            continue;
        relies |= slice_find(slice_of_value(value_get(job, "code")), prerequisite->use) != NULL;
        for (size_t i = 0; i < json_array_size(argv); i++)
            relies |= slice_find(slice_of_value(json_array_get(argv, i)), prerequisite->use) != NULL;
    }
    return relies;
}

void setup_for_writable(json_t *steps) {
    for (size_t i = 0; i < COUNT_OF(prerequisites); i++)
        if (rely_on(steps, &prerequisites[i]))
            json_array_insert_new(steps, 0,
                                  value_pack("{s{sss[sss]}sb}", "job", "op", "command", "argv", "sh", "-c",
                                             prerequisites[i].command, "setup", 1));
}

/* The agent programs that have a tool for Python run it in Jupyter. */
void setup_for_jupyter(const json_t *run) {
    json_t *steps = value_get(run, "steps"), *step;
    size_t index;
    if (!value_has_text(run, "format", "notebook") && !value_get(run, "agent"))
        return;
    json_array_foreach (steps, index, step) {
        const json_t *job = value_get(step, "job");
        if (value_has_text(job, "language", "python") && slice_find(slice_of_value(value_get(job, "code")), "pandas")) {
            json_array_insert_new(steps, index, value_pack("{s{ss}sb}", "job", "code", LIMIT_COLUMNS, "setup", 1));
            return;
        }
    }
}
