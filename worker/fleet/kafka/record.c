#include "worker/fleet/kafka/record.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"

size_t record_envelope_bytes(const struct record *record) {
    const struct message *message = &record->message;
    size_t size = message->key_len;
    for (size_t i = 0; i < message->header_count; i++)
        size += sizeof(struct header) + strlen(message->headers[i].name) + 1 + message->headers[i].len;
    return size;
}

size_t record_cost_bytes(const struct record *record) {
    return TASK_OVERHEAD_BYTES + record_envelope_bytes(record) + record->message.value_len;
}

void record_fingerprint(char out[FINGERPRINT_SIZE], const struct record *record) {
    const struct message *message = &record->message;
    char digest[65];
    digest_sha256_hex(digest, message->value ? message->value : "", message->value_len);
    scoped_buffer struct buffer all = {0};
    buffer_printf(&all, "%s %" PRId64 " %zu ", digest, record->place.time_ms, message->key_len);
    buffer_append(&all, message->key, message->key_len);
    for (size_t i = 0; i < message->header_count; i++) {
        buffer_printf(&all, " %s %zu ", message->headers[i].name, message->headers[i].len);
        buffer_append(&all, message->headers[i].value, message->headers[i].len);
    }
    digest_sha256_hex(digest, all.data, all.len);
    (void)snprintf(out, FINGERPRINT_SIZE, "%.*s", FINGERPRINT_SIZE - 1, digest);
}

const char *record_topic_suffix(const struct record_place *place) {
    return place->control ? "control" : "jobs";
}

json_t *record_log_name(bool control, int32_t partition) {
    return must(json_sprintf("%s:%d", record_topic_suffix(&(struct record_place){.control = control}), partition));
}

static const void *put(char **at, const void *bytes, size_t len) {
    if (!bytes)
        return NULL;
    const void *copy = memcpy(*at, bytes, len);
    *at += len;
    return copy;
}

struct record *record_copy(const struct record *record) {
    const struct message *from = &record->message;
    struct record *copy = must(malloc(sizeof *copy + record_envelope_bytes(record) + from->value_len));
    *copy = *record;
    struct header *headers = (struct header *)(copy + 1);
    char *at = (char *)(headers + from->header_count);
    for (size_t i = 0; i < from->header_count; i++) {
        headers[i] = from->headers[i];
        headers[i].name = put(&at, headers[i].name, strlen(headers[i].name) + 1);
        headers[i].value = put(&at, headers[i].value, headers[i].len);
    }
    copy->message.headers = headers;
    copy->message.key = put(&at, from->key, from->key_len);
    copy->message.value = put(&at, from->value, from->value_len);
    return copy;
}

json_t *record_place_to_value(const struct record_place *place) {
    return value_pack("{sbsisIsI}", "control", place->control, "partition", place->partition, "offset",
                      (json_int_t)place->offset, "time", (json_int_t)place->time_ms);
}

struct record_place record_place_from_value(const json_t *value) {
    return (struct record_place){.control = value_get_flag(value, "control"),
                                 .partition = (int32_t)value_get_int(value, "partition", -1),
                                 .offset = value_get_int(value, "offset", -1),
                                 .time_ms = value_get_int(value, "time", -1)};
}

static json_t *binary_or_null(const void *bytes, size_t len) {
    return bytes ? value_binary(bytes, len) : json_null();
}

json_t *record_to_value(const struct record *record) {
    const struct message *message = &record->message;
    json_t *headers = must(json_array());
    for (size_t i = 0; i < message->header_count; i++) {
        const struct header *header = &message->headers[i];
        json_array_append_new(headers, value_pack("[oo]", value_binary(header->name, strlen(header->name)),
                                                  binary_or_null(header->value, header->len)));
    }
    return value_pack("{sososososo*}", "place", record_place_to_value(&record->place), "key",
                      binary_or_null(message->key, message->key_len), "value",
                      binary_or_null(message->value, message->value_len), "headers", headers, "replaced",
                      record->replaced ? json_true() : NULL);
}

struct record *record_from_value(const json_t *value) {
    struct record record = {.place = record_place_from_value(value_get(value, "place")),
                            .replaced = value_get_flag(value, "replaced")};
    struct message *message = &record.message;
    message->key = value_bytes(value_get(value, "key"), &message->key_len);
    message->value = value_bytes(value_get(value, "value"), &message->value_len);
    const json_t *list = value_get(value, "headers");
    message->header_count = json_array_size(list);
    struct header *headers = memory_zeroed(message->header_count * sizeof *headers);
    message->headers = headers;
    bool whole = message->value && record.place.partition >= 0 && record.place.offset >= 0;
    for (size_t i = 0; i < message->header_count; i++) {
        const json_t *pair = json_array_get(list, i);
        size_t name_len;
        headers[i].name = value_bytes(json_array_get(pair, 0), &name_len);
        headers[i].value = value_bytes(json_array_get(pair, 1), &headers[i].len);
        whole = whole && headers[i].name;
    }
    struct record *copy = whole ? record_copy(&record) : NULL;
    free(headers);
    return copy;
}
