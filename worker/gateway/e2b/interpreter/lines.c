#include "worker/gateway/e2b/interpreter/lines.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/codec.h"

#define CUT_MESSAGE_BYTES 4000 /* A truncated message keeps at least this many bytes of the original. */

json_t *line_of_output(const char *stream, const char *bytes, size_t len) {
    char now[CLOCK_TEXT_SIZE];
    clock_format(now, clock_wall_ms());
    return value_pack("{sssoss}", "type", stream, "text", value_text(bytes, len), "timestamp", now);
}

json_t *line_of_error(const char *name, const char *message, const char *traceback) {
    return value_pack("{sssososo}", "type", "error", "name", value_text(name, strlen(name)), "value",
                      value_text(message, strlen(message)), "traceback", value_text(traceback, strlen(traceback)));
}

static bool was_cut(const char *message) {
    static const char *const endings[] = {"...", " more characters]"};
    size_t len = strlen(message);
    for (size_t i = 0; len > CUT_MESSAGE_BYTES && i < COUNT_OF(endings); i++)
        if (strcmp(message + len - strlen(endings[i]), endings[i]) == 0)
            return true;
    return false;
}

/* A result's message is short, but a Python traceback ends with the whole of it. Some frameworks return their answer
 * that way. NULL if it is not to be had. */
static char *whole_message(const char *name, const char *message, const char *traceback) {
    if (!was_cut(message) || !text_after(traceback, "Traceback"))
        return NULL;
    scoped_text char *start = text_format("%s: %.*s", name, CUT_MESSAGE_BYTES, message);
    const char *found = strstr(traceback, start);
    if (!found)
        return NULL;
    found += strlen(name) + strlen(": ");
    return memory_copy(found, strlen(found) - (found[strlen(found) - 1] == '\n'));
}

json_t *line_of_failure(const json_t *error, const char *traceback) {
    const char *name = value_get_text(error, "name"), *message = value_get_text(error, "message");
    name = name ? name : "Error";
    message = message ? message : "";
    scoped_text char *whole = traceback ? whole_message(name, message, traceback) : NULL;
    return line_of_error(name, whole ? whole : message, traceback ? traceback : "");
}

json_t *line_of_display(void) {
    return value_pack("{sssb}", "type", "result", "is_main_result", false);
}

/* E2B takes the quotes off a string's text, and gives a map or a list as JSON too. */
json_t *line_of_value(const char *repr, json_t *value) {
    size_t len = strlen(repr);
    size_t quotes = len >= 2 && strchr("'\"", *repr) && repr[len - 1] == *repr;
    return value_pack("{sssbsosO*}", "type", "result", "is_main_result", true, "text",
                      value_text(repr + quotes, len - 2 * quotes), "json",
                      json_is_object(value) || json_is_array(value) ? value : NULL);
}

static json_t *as_base64(const char *bytes, size_t len) {
    scoped_buffer struct buffer text = {0};
    base64_encode(&text, bytes, len);
    return value_text(text.data, text.len);
}

void line_add_form(json_t *line, const char *media_type, const char *bytes, size_t len) {
    static const char *const fields[][2] = {
        {"image/png", "png"},  {"image/jpeg", "jpeg"},        {"application/pdf", "pdf"}, {"image/svg+xml", "svg"},
        {"text/html", "html"}, {"text/markdown", "markdown"}, {"text/latex", "latex"},    {"application/json", "json"}};
    bool is_json = strcmp(media_type, "application/json") == 0;
    bool is_binary = !is_json && !text_after(media_type, "text/") && strcmp(media_type, "image/svg+xml") != 0;
    json_t *form = is_json ? codec_decode(ENCODING_JSON, bytes, len, &(struct error){0}) : NULL;
    form = form ? form : is_binary ? as_base64(bytes, len) : value_text(bytes, len);
    size_t i = 0;
    while (i < COUNT_OF(fields) && strcmp(media_type, fields[i][0]) != 0)
        i++;
    if (i < COUNT_OF(fields))
        json_object_set_new(line, fields[i][1], form);
    else
        json_object_set_new(line, "extra", value_pack("{so}", media_type, form));
    if (is_binary && !value_get(line, "text")) /* Programs show this in place of a picture. */
        json_object_set_new(line, "text", json_sprintf("<%s, %zu bytes>", media_type, len));
}
