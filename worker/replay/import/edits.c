/* Recognises the calls that edit files, and makes steps of them. The edit itself is done in the sandbox by
 * edit/editor.py, which gets the call's arguments as they were written. Its step compares only whether it applied. */
#include <string.h>

#include "common/wire/codec.h"
#include "worker/replay/import/importers.h"
#include "worker/replay/pattern.h"

#define SHOWN_MAX_BYTES (4 * KIB)
#define PATCH_BEGIN "*** Begin Patch"
#define PATCH_END "*** End Patch"

/* The first line of stdin is the request. The player appends the editor, so that a plan need not hold it many times. */
#define RUN_EDITOR                                                                                                     \
    "\"$(command -v python3 || command -v python || echo python3)\" -ISc "                                             \
    "'import sys; REQUEST = sys.stdin.buffer.readline(); exec(sys.stdin.buffer.read())'"

/* A call fits a row if it has one of the keys. editor.py has a function for each kind. */
static const struct {
    const char *kind, *tools, *keys;
} editors[] = {
    {"editor", "str_replace_editor str_replace_based_edit_tool text_editor_code_execution text_editor file_editor",
     "command"},
    {"write", "write write_file create_file", "content file_text"},
    {"replace", "edit multiedit", "old_string oldString edits"},
    {"patch", "apply_patch applypatch", "input patch"},
    {"operation", "apply_patch_call", "type"},
    {"window", "create edit insert set_cursors", "filename search replacement_text text start_line"},
};

/* Takes the arguments. */
static void make_edit(json_t *step, const char *kind, json_t *arguments, struct slice shown) {
    json_object_set_new(step, "edit", value_pack("{ssso}", "kind", kind, "arguments", arguments));
    json_object_set_new(step, "code", slice_clipped(shown, SHOWN_MAX_BYTES));
    json_object_set_new(step, "job", value_pack("{ssss}", "code", RUN_EDITOR, "language", "bash"));
}

static bool has_any(const json_t *arguments, const char *keys) {
    for (struct slice rest = slice_of(keys), key; slice_next_word(&rest, &key);)
        if (json_object_getn(arguments, key.at, key.len))
            return true;
    return false;
}

bool edit_from_call(json_t *step, const char *tool, json_t *arguments) {
    for (size_t i = 0; i < COUNT_OF(editors); i++) {
        if (!word_is_in(tool, editors[i].tools))
            continue;
        if (value_is_text(arguments) && strcmp(editors[i].kind, "patch") == 0) {
            make_edit(step, "patch", value_pack("{sO}", "input", arguments), slice_of_value(arguments));
            return true;
        }
        if (!has_any(arguments, editors[i].keys) || value_has_text(arguments, "command", "view"))
            continue;
        scoped_buffer struct buffer shown = {0};
        buffer_printf(&shown, "%s ", value_get_text(step, "tool"));
        codec_encode(ENCODING_JSON, arguments, &shown);
        make_edit(step, editors[i].kind, json_incref(arguments), slice_of_buffer(&shown));
        return true;
    }
    return false;
}

bool edit_from_shell(json_t *step, const json_t *code) {
    const json_t *last = json_is_array(code) ? json_array_get(code, json_array_size(code) - 1) : code;
    struct slice text = slice_trim(slice_of_value(last)), rest = text;
    struct pattern_holes folder = {.text = slice_of("")};
    bool is_argument = word_is_in(json_string_value(json_array_get(code, 0)), "apply_patch applypatch");
    pattern_take(&rest, "cd * && ", &folder);
    if (!is_argument && !pattern_take(&rest, "apply_patch*<<*\n", NULL) &&
        !pattern_take(&rest, "applypatch*<<*\n", NULL))
        return false;
    const char *end = slice_find(rest, "\n" PATCH_END);
    if (!slice_starts(rest, PATCH_BEGIN) || !end)
        return false;
    struct slice patch = slice_before(rest, end + strlen("\n" PATCH_END));
    /* Only the here-document's closing line may follow the patch. */
    if (!pattern_is(slice_trim(slice_from(rest, patch.len)), "*", NULL))
        return false;
    make_edit(step, "patch",
              value_pack("{soso}", "input", value_text(patch.at, patch.len), "cd",
                         value_text(folder.text.at, folder.text.len)),
              text);
    return true;
}

void edit_from_code(json_t *step, const char *kind, json_t *code) {
    make_edit(step, kind, value_pack("{sO}", "code", code), slice_of_value(code));
}

void edit_finish(json_t *step, bool expands_tabs) {
    json_t *request = value_get(step, "edit");
    struct slice answer = slice_of_value(value_get(value_get(step, "result"), "output"));
    json_object_set_new(request, "answer", value_text(answer.at, answer.len < KIB ? answer.len : KIB));
    json_object_set_new(request, "expands_tabs", json_boolean(expands_tabs));
    scoped_buffer struct buffer line = {0};
    codec_encode(ENCODING_JSON, request, &line);
    buffer_append(&line, "\n", 1);
    json_object_set_new(value_get(step, "job"), "stdin", value_text(line.data, line.len));
    json_object_set_new(step, "edit", json_true());
    if (value_get(step, "result"))
        json_object_set_new(step, "result", value_pack("{ssss}", "status", "ok", "stdout", ""));
}
