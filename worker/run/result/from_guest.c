/* Fills a draft from a guest's `result` frame. The guest shares its sandbox with the code, so each field is checked
 * and bounded, and no unknown field is copied. */
#include <string.h>

#include "common/base/host.h"
#include "common/base/text.h"
#include "common/base/utf8.h"
#include "common/wire/channel.h"
#include "worker/run/result/draft.h"
#include "worker/run/result/media_type.h"

#define PATH_MAX_BYTES 4096
#define LABEL_MAX_BYTES 256
#define MESSAGE_MAX_BYTES (9 * KIB)
#define BLOB_MAX_BYTES ((int64_t)(64 * MIB)) /* Of each stream, and of all that a kernel made. */
#define NUMBER_MAX 1e12
#define HISTORY_MAX_DEPTH (VALUE_MAX_DEPTH + 5)

struct reading {
    struct draft *draft;
    json_t *frame, *result;
    int64_t file_room, part_room; /* The bytes that may yet be stored. */
    const char *path;             /* The job's own, or NULL. */
};

/* Bytes in the frame, or a blob in the guest. */
struct content {
    json_t *data;
    int64_t blob, size;
};

static bool read_content(const json_t *map, struct content *content) {
    *content = (struct content){.blob = value_get_int(map, "blob", -1), .size = value_get_int(map, "size", -1)};
    json_t *data = value_get(map, "data");
    if (value_is_binary(data)) {
        content->data = data;
        content->size = text_ends_of(data).size;
    }
    return content->data || (content->blob >= 0 && content->size >= 0);
}

/* Marks a payload that is only the beginning of something. */
static void mark_if_cut(struct payload *payload, int64_t full_size) {
    if (full_size > payload->size)
        json_object_set_new(payload->artifact, "cut_from", json_integer(full_size));
}

static void count_against(struct payload *payload, int64_t blob, int64_t *room, const char *message) {
    payload->blob = blob;
    if (payload->size <= *room)
        *room -= payload->size;
    else
        payload_failed(payload, "ArtifactTooLarge", message);
}

static void count_against_parts(struct reading *reading, struct payload *payload, int64_t blob) {
    count_against(payload, blob, &reading->part_room, "a job's figures and large values may take 64 MiB in all");
}

static json_t *bounded_text(const json_t *value, size_t max_len, const char *otherwise) {
    struct text_ends ends = text_ends_of(value);
    bool usable = value_is_text(value) || value_is_binary(value);
    return usable && ends.size ? text_excerpt(&ends, max_len, NULL) : json_string(otherwise);
}

static void copy_number(json_t *to, const json_t *from, const char *key) {
    json_t *number = json_object_get(from, key);
    if (json_is_number(number) && json_number_value(number) >= 0 && json_number_value(number) <= NUMBER_MAX)
        json_object_set(to, key, number);
}

/* A guest sets `execution_time` only if it has handed the job to a kernel. The guest of release 0.1.0 then passes on
 * whatever status the kernel states. We believe that nothing ran only if that status repeats this worker's own refusal
 * of an install. */
static bool has_started(const json_t *frame, const struct draft_order *order) {
    return value_get(frame, "execution_time") &&
           !(order->install_refusal && value_has_text(frame, "status", order->install_refusal));
}

static int read_outcome(struct reading *reading, const struct draft_order *order, struct error *err) {
    static const struct {
        const char *status, *error_name;
        bool ran;
    } outcomes[] = {
        {"ok", NULL, true},
        {"error", "Error", true},
        {"timeout", "Timeout", true},
        {"out_of_memory", "OutOfMemory", true},
        {"cancelled", "Cancelled", true},
        {"rejected", "InvalidJob", false},
        {"unavailable", "Error", false},
    };
    size_t i = 0;
    while (i < COUNT_OF(outcomes) && !value_has_text(reading->frame, "status", outcomes[i].status))
        i++;
    if (i == COUNT_OF(outcomes))
        return error_set(err, ERROR_INVALID, "its status is not one that a guest may give");
    if (!outcomes[i].ran && has_started(reading->frame, order)) {
        i = 1; /* `error`. */
        json_object_set_new(reading->result, "exit_code", json_integer(1));
    }
    if (outcomes[i].ran && json_is_integer(value_get(reading->frame, "exit_code"))) {
        int64_t code = value_get_int(reading->frame, "exit_code", 0);
        code = code < INT32_MIN || code > INT32_MAX ? 1 : code;
        json_object_set_new(reading->result, "exit_code", json_integer(code));
        i += !outcomes[i].error_name && code; /* `ok` means exit code 0. */
    }
    json_object_set_new(reading->result, "status", json_string(outcomes[i].status));
    if (outcomes[i].error_name) {
        const json_t *error = value_get(reading->frame, "error");
        json_t *name = bounded_text(value_get(error, "name"), LABEL_MAX_BYTES, outcomes[i].error_name);
        json_t *message = bounded_text(value_get(error, "message"), MESSAGE_MAX_BYTES, "");
        json_object_set_new(reading->result, "error", value_pack("{soso}", "name", name, "message", message));
    }
    return 0;
}

static void read_measures(struct reading *reading) {
    copy_number(reading->result, reading->frame, "execution_time");
    if (json_is_integer(value_get(reading->frame, "cell_number")))
        copy_number(reading->result, reading->frame, "cell_number");
    json_object_set_new(reading->result, "interpreter_lost",
                        json_boolean(value_get_flag(reading->frame, "interpreter_lost")));
    json_t *metrics = must(json_object());
    copy_number(metrics, value_get(reading->frame, "metrics"), "cpu_ms");
    copy_number(metrics, value_get(reading->frame, "metrics"), "peak_memory_mb");
    json_object_set_new(reading->result, "metrics", metrics);
    if (value_get_text(reading->frame, "interpreter")) {
        json_t *name = bounded_text(value_get(reading->frame, "interpreter"), LABEL_MAX_BYTES, "");
        json_object_set_new(reading->result, "ran_on", value_pack("{so}", "interpreter", name));
    }
}

static void read_hosts(struct reading *reading, const char *field) {
    const json_t *given = value_get(reading->frame, field);
    if (!json_is_array(given))
        return;
    json_t *hosts = must(json_array());
    for (size_t i = 0; i < json_array_size(given) && i < EGRESS_REPORTED_MAX; i++) {
        json_t *item = json_array_get(given, i);
        struct host host;
        if (value_is_text(item) && host_parse(&host, json_string_value(item), json_string_length(item)) && host.port)
            json_array_append(hosts, item);
    }
    json_object_set_new(reading->result, field, hosts);
}

static int read_long_stream(struct reading *reading, enum draft_text text, const json_t *stream, struct error *err) {
    const json_t *head = value_get(stream, "head"), *tail = value_get(stream, "tail");
    struct text_ends *ends = &reading->draft->texts[text];
    ends->head = value_bytes(head, &ends->head_len);
    ends->tail = value_bytes(tail, &ends->tail_len);
    ends->size = value_get_int(stream, "size", -1);
    int64_t blob = value_get_int(stream, "blob", -1), kept = value_get_int(stream, "kept", -1);
    if (!value_is_binary(head) || !value_is_binary(tail) || ends->size < (int64_t)(ends->head_len + ends->tail_len) ||
        kept > ends->size || kept > BLOB_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "its %s is malformed", draft_text_name(text));
    size_t whole = ends->head_len - utf8_unfinished_suffix(ends->head, ends->head_len);
    const char *media_type = utf8_is_valid(ends->head, whole) ? "text/plain" : MEDIA_TYPE_BYTES;
    struct payload *payload =
        draft_add_ref(reading->draft, reading->result, draft_text_name(text), media_type, NULL, kept < 0 ? 0 : kept);
    payload->blob = blob;
    mark_if_cut(payload, ends->size);
    if (blob < 0 || kept < 0)
        payload_failed(payload, "ArtifactUnreadable", "the sandbox could not keep the output");
    return 0;
}

static int read_stream(struct reading *reading, enum draft_text text, struct error *err) {
    const char *field = draft_text_name(text);
    const json_t *stream = value_get(reading->frame, field), *data = value_get(stream, "data");
    if (!stream || value_is_binary(data))
        reading->draft->texts[text] = text_ends_of(data);
    else if (read_long_stream(reading, text, stream, err) < 0)
        return -1;
    draft_set_text(reading->draft, text, TEXT_MAX_BYTES);
    json_object_set_new(reading->result, text == TEXT_STDOUT ? "stdout_bytes" : "stderr_bytes",
                        json_integer(reading->draft->texts[text].size));
    return 0;
}

/* The size of what the guest moved out of that field, or -1. */
static int64_t read_ref(struct reading *reading, json_t *holder, const char *field, const char *media_type) {
    struct content content;
    const json_t *ref = value_get(value_get(reading->frame, "refs"), field);
    if (!read_content(ref, &content))
        return -1;
    struct payload *payload = draft_add_ref(reading->draft, holder, field, media_type, content.data, content.size);
    mark_if_cut(payload, value_get_int(ref, "cut_from", 0));
    count_against_parts(reading, payload, content.blob);
    return value_get_int(payload->artifact, "cut_from", content.size);
}

static void read_text(struct reading *reading, enum draft_text text, const json_t *from) {
    json_t *holder = draft_text_holder(reading->draft, text);
    if (!holder)
        return;
    const json_t *value = value_get(from, draft_text_name(text));
    int64_t full_size = read_ref(reading, holder, draft_text_name(text), "text/plain");
    if (!value_is_text(value) && !value_is_binary(value))
        return;
    struct text_ends *ends = &reading->draft->texts[text];
    *ends = text_ends_of(value);
    draft_set_text(reading->draft, text, TEXT_MAX_BYTES);
    if (full_size > ends->size) /* If the text is cut again, its marker must count from the original size. */
        ends->size = full_size;
}

static void set_value(struct reading *reading, json_t *value, struct shape shape, size_t max_depth) {
    json_object_set(reading->result, "value", value);
    if (shape.depth > max_depth || shape.items > VALUE_MAX_ITEMS || shape.nul_key)
        draft_move(reading->draft, "value");
}

static void read_value(struct reading *reading, json_t *history) {
    json_t *value = value_get(reading->frame, "value");
    if (history) {
        if (value_has_text(reading->result, "status", "ok"))
            set_value(reading, history, shape_of(history), HISTORY_MAX_DEPTH);
    } else if (read_ref(reading, reading->result, "value", "application/json") < 0 && value) {
        struct shape shape = shape_of(value);
        if (!shape.tagged)
            set_value(reading, value, shape, VALUE_MAX_DEPTH);
    }
}

/* Callers may save an artifact under its path, so the path must not lead out of their folder. The exception is the
 * job's own `path`, which the caller chose. */
static json_t *read_path(const struct reading *reading, const json_t *value) {
    size_t len;
    const char *path = value_bytes(value, &len);
    if (!path || value_is_opaque(value) || len > PATH_MAX_BYTES || strlen(path) != len)
        return NULL;
    return text_is_plain_path(path) || (reading->path && strcmp(path, reading->path) == 0) ? value_text(path, len)
                                                                                           : NULL;
}

static bool read_artifact(struct reading *reading, const json_t *entry, json_t *artifacts) {
    struct content content;
    scoped_json json_t *path = read_path(reading, value_get(entry, "path"));
    if (!path || !read_content(entry, &content) || json_array_size(artifacts) == ARTIFACTS_MAX_COUNT)
        return false;
    const char *stated = value_get_text(entry, "media_type");
    const char *media_type = stated && media_type_is_valid(stated) ? stated : media_type_of(json_string_value(path));
    struct payload *payload = draft_add(reading->draft, path, media_type, content.data, content.size);
    if (value_get_flag(entry, "executable"))
        json_object_set_new(payload->artifact, "executable", json_true());
    if (stated && value_get_flag(entry, "is_value"))
        json_object_set_new(payload->artifact, "is_value", json_true());
    if (stated)
        count_against_parts(reading, payload, content.blob);
    else /* Sparse files and hard links can be larger than the disk that they are on. */
        count_against(payload, content.blob, &reading->file_room,
                      "a job's artifacts may take no more than sandbox.disk_mb");
    json_array_append(artifacts, payload->artifact);
    return true;
}

static void read_artifacts(struct reading *reading) {
    int64_t omitted = value_get_int(reading->frame, "artifacts_omitted", 0);
    omitted = omitted < 0 || omitted > INT32_MAX ? 0 : omitted;
    json_t *artifacts = must(json_array()), *entries = value_get(reading->frame, "artifacts"), *entry;
    size_t index;
    json_array_foreach (entries, index, entry)
        omitted += !read_artifact(reading, entry, artifacts);
    json_object_set_new(reading->result, "artifacts", artifacts);
    if (omitted)
        json_object_set_new(reading->result, "artifacts_omitted", json_integer(omitted));
}

int draft_read(struct draft *draft, json_t *frame, const struct draft_order *order, struct error *err) {
    *draft = (struct draft){.result = must(json_object()), .encoding = order->encoding, .frame = json_incref(frame)};
    struct reading reading = {draft, frame, draft->result, order->disk_bytes, BLOB_MAX_BYTES, order->path};
    if (!value_has_text(frame, "id", order->id))
        return error_set(err, ERROR_INVALID, "it is for another job");
    if (read_outcome(&reading, order, err) < 0)
        return -1;
    read_measures(&reading);
    read_hosts(&reading, "reached_hosts");
    read_hosts(&reading, "refused_hosts");
    read_artifacts(&reading); /* First, so that artifacts get the room for inline `data` before anything else. */
    if (read_stream(&reading, TEXT_STDOUT, err) < 0 || read_stream(&reading, TEXT_STDERR, err) < 0)
        return -1;
    read_value(&reading, order->history);
    read_text(&reading, TEXT_REPR, frame);
    read_text(&reading, TEXT_TRACEBACK, value_get(frame, "error"));
    return 0;
}
