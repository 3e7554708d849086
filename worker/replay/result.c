#include "worker/replay/result.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/base/text_list.h"

json_t *result_ref(const json_t *result, const char *field) {
    scoped_text char *name = text_format("%s_ref", field);
    return value_get(result, name);
}

static bool read_ref(const json_t *result, const char *field, struct buffer *out) {
    struct slice data = slice_of_value(value_get(result_ref(result, field), "data"));
    scoped_buffer struct buffer bytes = {0};
    if (!data.len || !base64_decode(&bytes, data.at, data.len))
        return false;
    slice_append(out, slice_of_buffer(&bytes));
    return true;
}

bool result_text(const json_t *result, const char *field, struct buffer *out) {
    if (read_ref(result, field, out))
        return true;
    slice_append(out, slice_of_value(value_get(result, field)));
    return !result_ref(result, field);
}

json_t *result_value(const json_t *result, const char *field) {
    scoped_buffer struct buffer text = {0};
    if (read_ref(result, field, &text))
        return json_loadb(text.data, text.len, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    return json_incref(value_get(result, field));
}

bool result_is_image(const json_t *artifact) {
    return word_is_in(value_get_text(artifact, "media_type"),
                      "image/png image/jpeg image/gif image/webp image/svg+xml");
}

json_t *result_figures(const json_t *result) {
    scoped_json json_t *artifacts = result_value(result, "artifacts");
    json_t *figures = must(json_array()), *artifact;
    json_array_extend(figures, value_get(result, "figures"));
    size_t index;
    json_array_foreach (artifacts, index, artifact)
        if (result_is_image(artifact) && slice_starts(slice_of_value(value_get(artifact, "path")), "display/"))
            json_array_append(figures, artifact);
    return figures;
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void result_list_artifacts(const json_t *result, struct buffer *out) {
    scoped_json json_t *artifacts = result_value(result, "artifacts");
    struct text_list lines = {0};
    for (size_t i = 0; i < json_array_size(artifacts); i++) {
        const json_t *artifact = json_array_get(artifacts, i);
        scoped_text char *line = text_format("%s  sha256:%s\n", slice_of_value(value_get(artifact, "path")).at,
                                             slice_of_value(value_get(artifact, "sha256")).at);
        text_list_add(&lines, line, strlen(line));
    }
    if (lines.count)
        qsort(lines.items, lines.count, sizeof *lines.items, by_text);
    for (size_t i = 0; i < lines.count; i++)
        buffer_printf(out, "%s", lines.items[i]);
    text_list_free(&lines);
    if (value_get_int(result, "artifacts_omitted", 0))
        buffer_printf(out, "and %lld more\n", (long long)value_get_int(result, "artifacts_omitted", 0));
}
