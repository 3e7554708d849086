#include "worker/replay/play/sandbox_options.h"

#include <ctype.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/job/paths.h"
#include "worker/replay/play/setup.h"

#define READ_ONLY "Read-only file system"

void sandbox_options_open(struct sandbox_options *options, const json_t *run, const struct replay_options *replay) {
    *options = (struct sandbox_options){
        .steps = value_get(run, "steps"), .stated = must(json_object()), .optional = must(json_object())};
    json_object_update(options->optional, value_get(run, "preferred"));
    if (replay->image)
        json_object_del(options->optional, "image");
    json_object_update(options->stated, options->optional);
    const char *name;
    json_t *value;
    json_object_foreach (value_get(run, "sandbox"), name, value) {
        json_object_set(options->stated, name, value);
        json_object_del(options->optional, name);
    }
    if (value_get(options->optional, "writable"))
        setup_for_writable(options->steps);
    /* A recording states the options that it had. */
    options->tried_writable = value_has_text(run, "format", "recording") || value_get(options->stated, "writable");
}

static bool is_in_name(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '-';
}

static void move_in_text(json_t *value, const char *folder) {
    struct slice all = slice_of_value(value), rest = all;
    scoped_buffer struct buffer moved = {0};
    for (const char *found; (found = slice_find(rest, folder));) {
        const char *end = found + strlen(folder);
        bool is_path = (found == all.at || !(is_in_name(found[-1]) || found[-1] == '.')) && !is_in_name(*end);
        slice_append(&moved, slice_before(rest, is_path ? found : end));
        buffer_printf(&moved, "%s", is_path ? WORKSPACE : "");
        rest = slice_after(rest, end, 0);
    }
    if (!moved.len)
        return;
    slice_append(&moved, rest);
    json_string_setn(value, moved.data, moved.len);
}

static void move_to_workspace(json_t *value, const char *folder) {
    const char *key;
    json_t *item;
    size_t index;
    move_in_text(value, folder);
    json_array_foreach (value, index, item)
        move_to_workspace(item, folder);
    json_object_foreach (value, key, item)
        move_to_workspace(item, folder);
}

/* The fleet names the option that it refuses. */
static bool give_up_one(struct sandbox_options *options, const json_t *reply) {
    const json_t *error = value_get(reply, "error");
    struct slice message = slice_of_value(value_get(error, "message"));
    for (const char *const *name = (const char *[]){"writable", "workdir", "image", NULL}; *name; name++) {
        scoped_text char *field = text_format("sandbox.%s", *name);
        /* Look for "sandbox.image", since a refusal of `writable` or `workdir` may also say "image". */
        bool is_named = slice_find(message, strcmp(*name, "image") == 0 ? field : *name);
        if (!is_named || !value_get(options->optional, *name))
            continue;
        const char *folder = value_get_text(options->optional, "workdir");
        if (strcmp(*name, "workdir") == 0 && strcmp(folder, "/") != 0)
            move_to_workspace(options->steps, folder);
        json_object_del(options->optional, *name);
        json_object_del(options->stated, *name);
        buffer_printf(&options->note, "%sit ran without the log's `%s` (%.300s)", options->note.len ? "; " : "", *name,
                      message.at);
        return true;
    }
    return false;
}

static bool met_read_only(const json_t *result) {
    for (const char *const *key = (const char *[]){"output", "stdout", "stderr", NULL}; *key; key++)
        if (slice_find(slice_of_value(value_get(result, *key)), READ_ONLY))
            return true;
    return slice_find(slice_of_value(value_get(value_get(result, "error"), "message")), READ_ONLY);
}

bool sandbox_options_revise(struct sandbox_options *options, const struct step_end *end) {
    if (end->is_refusal)
        return give_up_one(options, end->reply);
    if (options->tried_writable || !met_read_only(end->reply) || met_read_only(value_get(end->step, "result")))
        return false;
    scoped_json json_t *more = value_pack("{sbss}", "writable", 1, "workdir", WORKSPACE);
    json_object_update_missing(options->stated, more);
    json_object_set_new(options->optional, "writable", json_true());
    setup_for_writable(options->steps);
    return options->tried_writable = true;
}

void sandbox_options_close(struct sandbox_options *options) {
    json_decref(options->stated);
    json_decref(options->optional);
    buffer_free(&options->note);
}
