#include "worker/guest/result/result.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"
#include "common/wire/codec.h"
#include "worker/guest/io.h"
#include "worker/guest/process/headroom.h"

#define VALUE_MAX_BYTES (256 * KIB)
#define VALUE_MAX_DEPTH 90
#define TEXT_MAX_BYTES (64 * KIB)
#define MESSAGE_MAX_BYTES (8 * KIB)
#define LABEL_MAX_BYTES ((size_t)200)
#define MAX_DISPLAYS 64
#define PATHS_MAX_BYTES (128 * KIB) /* Of all the files, so that the result always fits a frame. */

void result_init(struct result *result, const struct workspace *workspace, int64_t allowance) {
    *result = (struct result){.frame = value_pack("{ssss}", "type", "result", "status", "ok"),
                              .blobs = {.workspace = workspace},
                              .files = must(json_array()),
                              .displays = must(json_array()),
                              .file_fd = -1,
                              .spool_fd = -1,
                              .allowance = allowance};
    capture_init(&result->output[0], allowance);
    capture_init(&result->output[1], allowance);
}

void result_free(struct result *result) {
    if (!result->frame)
        return;
    json_decref(result->frame);
    json_decref(result->files);
    json_decref(result->displays);
    json_decref(result->part);
    capture_free(&result->output[0]);
    capture_free(&result->output[1]);
    blobs_clear(&result->blobs);
    close_fd(&result->file_fd);
    close_fd(&result->spool_fd);
    headroom_count_memfd(-result->spool_bytes);
    *result = (struct result){0};
}

/* The map under a key of the frame, made if need be. */
static json_t *section(struct result *result, const char *key) {
    if (!json_object_get(result->frame, key))
        json_object_set_new(result->frame, key, json_object());
    return json_object_get(result->frame, key);
}

static json_t *shortened(const json_t *text, size_t max_len) {
    size_t len;
    const char *bytes = value_bytes(text, &len);
    if (len <= max_len)
        return value_text(bytes, len);
    len = max_len - strlen("...");
    scoped_buffer struct buffer cut = {0};
    buffer_append(&cut, bytes, len - utf8_unfinished_suffix(bytes, len));
    buffer_printf(&cut, "...");
    return value_text(cut.data, cut.len);
}

bool result_says_nothing_ran(const json_t *map) {
    return value_has_text(map, "status", "rejected") || value_has_text(map, "status", "unavailable");
}

size_t result_decoded_bytes(const char *json, size_t len) {
    enum { MAP_BYTES = 256, LIST_BYTES = 160, ITEM_BYTES = 96 };
    size_t bytes = 2 * len;
    bool quoted = false;
    for (size_t i = 0; i < len; i++) {
        char c = json[i];
        if (!quoted)
            bytes += c == '{' ? MAP_BYTES : c == '[' ? LIST_BYTES : c == ',' || c == ':' ? ITEM_BYTES : 0;
        quoted ^= c == '"';
        i += c == '\\';
    }
    return bytes;
}

bool result_is_deeper(json_t *value, int levels) {
    if (!json_is_array(value) && !json_is_object(value))
        return false;
    if (!levels)
        return true;
    size_t index;
    const char *key;
    json_t *item;
    json_array_foreach (value, index, item)
        if (result_is_deeper(item, levels - 1))
            return true;
    json_object_foreach (value, key, item)
        if (result_is_deeper(item, levels - 1))
            return true;
    return false;
}

static json_t *add_ref(struct result *result, const char *field, struct blob blob, const char *media_type) {
    json_t *content = blobs_content(&result->blobs, blob);
    json_object_set_new(content, "media_type", json_string(media_type));
    json_object_set_new(section(result, "refs"), field, content);
    return content;
}

static json_t *holder_of(struct result *result, const char *field) {
    return strcmp(field, "traceback") == 0 ? section(result, "error") : result->frame;
}

static void take_text_part(struct result *result, const char *field, struct blob blob, int64_t true_size) {
    scoped_buffer struct buffer text = {0};
    if (true_size == blob.size && blob.size <= (int64_t)TEXT_MAX_BYTES) {
        io_read_at(blob.fd, blob.offset, (size_t)blob.size, &text);
    } else {
        size_t end_len = blob.size < (int64_t)TEXT_MAX_BYTES ? (size_t)blob.size / 4 : TEXT_MAX_BYTES / 4;
        io_read_at(blob.fd, blob.offset, end_len, &text);
        text.len -= utf8_unfinished_suffix(text.data, text.len);
        buffer_printf(&text, "\n[... cut: %lld bytes in all ...]\n", (long long)true_size);
        scoped_buffer struct buffer tail = {0};
        if (true_size == blob.size)
            io_read_at(blob.fd, blob.offset + blob.size - (int64_t)end_len, end_len, &tail);
        while (tail.len && ((unsigned char)tail.data[0] & 0xC0) == 0x80)
            buffer_consume(&tail, 1);
        buffer_append(&text, tail.data, tail.len);
        json_t *ref = add_ref(result, field, blob, "text/plain");
        if (true_size > blob.size)
            json_object_set_new(ref, "cut_from", json_integer(true_size));
    }
    json_object_set_new(holder_of(result, field), field, value_text(text.data, text.len));
}

static void take_value_part(struct result *result, struct blob blob) {
    scoped_buffer struct buffer text = {0};
    struct error err;
    scoped_json json_t *value = NULL;
    if (blob.size <= (int64_t)VALUE_MAX_BYTES && io_read_at(blob.fd, blob.offset, (size_t)blob.size, &text) == 0 &&
        text.len && headroom_take(result_decoded_bytes(text.data, text.len)))
        value = codec_decode(ENCODING_JSON, text.data, text.len, &err);
    if (value && !result_is_deeper(value, VALUE_MAX_DEPTH))
        json_object_set(result->frame, "value", value);
    else
        add_ref(result, "value", blob, "application/json");
}

static const char *extension_of(const char *media_type) {
    static const char *const known[][2] = {
        {"image/png", "png"},   {"image/jpeg", "jpg"},        {"image/gif", "gif"},      {"image/svg+xml", "svg"},
        {"text/html", "html"},  {"text/markdown", "md"},      {"text/latex", "tex"},     {"text/plain", "txt"},
        {"image/webp", "webp"}, {"application/json", "json"}, {"application/pdf", "pdf"}};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(media_type, known[i][0]) == 0)
            return known[i][1];
    return strstr(media_type, "+json") ? "json" : "bin";
}

static void take_display_part(struct result *result, struct blob blob) {
    const char *media_type = value_get_text(result->part, "media_type");
    if (!media_type || strlen(media_type) > LABEL_MAX_BYTES)
        media_type = "application/octet-stream";
    json_t *content = blobs_content(&result->blobs, blob);
    json_object_set_new(content, "media_type", json_string(media_type));
    if (value_get_flag(result->part, "is_value"))
        json_object_set_new(content, "is_value", json_true());
    json_object_set_new(
        content, "path",
        json_sprintf("display/%zu.%s", json_array_size(result->displays) + 1, extension_of(media_type)));
    json_array_append_new(result->displays, content);
}

void result_begin_part(struct result *result, json_t *header) {
    json_decref(result->part);
    result->part = json_incref(header);
    result->part_at = result->spooled;
    if (result->spool_fd < 0)
        result->spool_fd = memfd_create("parts", MFD_CLOEXEC);
}

void result_continue_part(struct result *result, const char *bytes, size_t len) {
    if (!result->part)
        return;
    if ((int64_t)len > result->allowance - result->spooled)
        len = (size_t)(result->allowance - result->spooled);
    ssize_t written = headroom_take(len) ? pwrite(result->spool_fd, bytes, len, result->spooled) : 0;
    result->spooled += written < 0 ? 0 : written;
    if (written != (ssize_t)len) /* Later bytes would follow a gap. */
        result->allowance = result->spooled;
    if (result->spooled > result->spool_bytes) {
        headroom_count_memfd(result->spooled - result->spool_bytes);
        result->spool_bytes = result->spooled;
    }
}

void result_end_part(struct result *result) {
    const char *name = value_get_text(result->part, "name");
    struct blob blob = {.fd = result->spool_fd, .offset = result->part_at, .size = result->spooled - result->part_at};
    int64_t true_size = value_get_int(result->part, "size", 0);
    bool whole = blob.size == true_size, display = name && strcmp(name, "display") == 0;
    bool fresh = name && !value_get(value_get(result->frame, "refs"), name),
         value = fresh && strcmp(name, "value") == 0;
    if (fresh && (strcmp(name, "repr") == 0 || strcmp(name, "traceback") == 0)) {
        take_text_part(result, name, blob, true_size);
    } else if (value && whole) {
        take_value_part(result, blob);
    } else if (display && whole && json_array_size(result->displays) < MAX_DISPLAYS) {
        take_display_part(result, blob);
    } else if (result->part) {
        result->value_too_large |= value;
        result->omitted += display;
        result->spooled = result->part_at;
    }
    json_decref(result->part);
    result->part = NULL;
}

static void add_part(struct result *result, const char *name, const char *bytes, size_t len) {
    scoped_json json_t *header = value_pack("{sssI}", "name", name, "size", (json_int_t)len);
    result_begin_part(result, header);
    result_continue_part(result, bytes, len);
    result_end_part(result);
}

void result_warn(struct result *result, const char *format, ...) {
    scoped_text char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int len = vasprintf(&text, format, arguments);
    va_end(arguments);
    capture_append(&result->output[1], must(len < 0 ? NULL : text), (size_t)len);
}

void result_warn_of_rounding(struct result *result, json_t *data) {
    json_int_t integer = json_integer_value(data);
    double rounded = (double)integer;
    if (!result->warned_of_rounding && (rounded >= 0x1p63 || (json_int_t)rounded != integer)) {
        result_warn(result,
                    "The integer %lld was rounded to %.0f, as this language reads it as a float. Send it as text.\n",
                    integer, rounded);
        result->warned_of_rounding = true;
    }
    size_t index;
    const char *key;
    json_t *item;
    json_array_foreach (data, index, item)
        result_warn_of_rounding(result, item);
    json_object_foreach (data, key, item)
        result_warn_of_rounding(result, item);
}

void result_set_value(struct result *result, json_t *value) {
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, value, &text);
    if (text.len <= VALUE_MAX_BYTES && !result_is_deeper(value, VALUE_MAX_DEPTH))
        json_object_set(result->frame, "value", value);
    else
        add_part(result, "value", text.data, text.len);
}

static void set_text(struct result *result, const char *field, json_t *text) {
    if (!value_is_text(text))
        return;
    if (json_string_length(text) <= TEXT_MAX_BYTES)
        json_object_set(holder_of(result, field), field, text);
    else
        add_part(result, field, json_string_value(text), json_string_length(text));
}

void result_take_done(struct result *result, const json_t *done) {
    if (value_get(done, "value"))
        result_set_value(result, value_get(done, "value"));
    set_text(result, "repr", value_get(done, "repr"));
    const json_t *error = value_get(done, "error");
    if (!value_get_text(error, "name"))
        return;
    json_object_set_new(section(result, "error"), "name", shortened(value_get(error, "name"), LABEL_MAX_BYTES));
    json_object_set_new(section(result, "error"), "message", shortened(value_get(error, "message"), MESSAGE_MAX_BYTES));
    set_text(result, "traceback", value_get(error, "traceback"));
}

static void add_file(struct result *result, const char *path, mode_t mode, struct blob blob) {
    result->path_bytes += strlen(path);
    if (result->path_bytes > PATHS_MAX_BYTES) {
        result->omitted++;
        return;
    }
    json_t *content = blobs_content(&result->blobs, blob);
    json_object_set_new(content, "path", value_text(path, strlen(path)));
    if (mode & S_IXUSR)
        json_object_set_new(content, "executable", json_true());
    json_array_append_new(result->files, content);
}

void result_add_changes(struct result *result, struct changes *changes, pid_t mapper, const json_t *patterns) {
    struct change_list changed;
    changed.count = 0;
    changed.omitted = 0;
    changed.patterns = patterns;
    changes_collect(changes, mapper, &changed);
    result->omitted += changed.omitted;
    for (size_t i = 0; i < changed.count; i++) {
        const char *plain = changed.paths[i];
        struct stat info;
        scoped_fd int fd = workspace_open_file(result->blobs.workspace, plain, &info);
        if (fd >= 0)
            add_file(result, plain, info.st_mode, (struct blob){.path = plain, .size = info.st_size});
        else
            result->omitted++;
    }
    change_list_clear(&changed);
}

void result_take_file(struct result *result, const char *path, mode_t mode, struct blob range) {
    assert(result->file_fd < 0);
    result->file_fd = range.fd;
    add_file(result, path, mode, range);
}

void result_set_error(struct result *result, const json_t *map) {
    json_object_set(result->frame, "status", value_get(map, "status"));
    json_object_set_new(section(result, "error"), "name", shortened(value_get(map, "name"), LABEL_MAX_BYTES));
    json_object_set_new(section(result, "error"), "message", shortened(value_get(map, "message"), MESSAGE_MAX_BYTES));
}

void result_drop_value(struct result *result) {
    for (size_t i = 0; i < 2; i++) {
        json_object_del(result->frame, i ? "repr" : "value");
        json_object_del(json_object_get(result->frame, "refs"), i ? "repr" : "value");
    }
}

void result_seal(struct result *result) {
    for (size_t i = 0; i < COUNT_OF(result->output); i++) {
        json_t *stream = capture_describe(&result->output[i], &result->blobs);
        if (stream)
            json_object_set_new(result->frame, i ? "stderr" : "stdout", stream);
    }
    if (!value_get(value_get(result->frame, "error"), "name"))
        json_object_del(result->frame, "error");                        /* A traceback came, but no error. */
    result->omitted += value_has_text(result->part, "name", "display"); /* Its kernel stopped halfway. */
    json_array_extend(result->files, result->displays);
    if (json_array_size(result->files))
        json_object_set(result->frame, "artifacts", result->files);
    if (result->omitted)
        json_object_set_new(result->frame, "artifacts_omitted", json_integer(result->omitted));
}
