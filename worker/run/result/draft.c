#include "worker/run/result/draft.h"

#include <stdio.h>

#include "common/base/utf8.h"
#include "common/wire/digest.h"
#include "common/wire/reply.h"
#include "worker/run/result/media_type.h"

#define SHORT_TEXT_BYTES (4 * KIB)
#define FLEET_FIELDS_BYTES (2 * KIB) /* What the fleet adds to a result, but for `meta`. */
#define DATA_KEY_BYTES 10            /* "data":"" and a comma. */

struct payload *draft_add(struct draft *draft, json_t *path, const char *media_type, json_t *data, int64_t size) {
    draft->payloads = must(reallocarray(draft->payloads, draft->count + 1, sizeof *draft->payloads));
    struct payload *payload = &draft->payloads[draft->count++];
    *payload = (struct payload){.data = json_incref(data), .size = size};
    payload->artifact = value_pack("{sOsssI}", "path", path, "media_type", media_type, "size", (json_int_t)size);
    return payload;
}

struct payload *draft_add_ref(struct draft *draft, json_t *holder, const char *field, const char *media_type,
                              json_t *data, int64_t size) {
    scoped_json json_t *path = value_pack("s", field);
    scoped_text char *key = text_format("%s_ref", field);
    struct payload *payload = draft_add(draft, path, media_type, data, size);
    json_object_set(holder, key, payload->artifact);
    return payload;
}

const char *draft_text_name(enum draft_text text) {
    static const char *const names[TEXT_COUNT] = {"stdout", "stderr", "repr", "traceback"};
    return names[text];
}

json_t *draft_text_holder(const struct draft *draft, enum draft_text text) {
    return text == TEXT_TRACEBACK ? value_get(draft->result, "error") : draft->result;
}

void draft_set_text(struct draft *draft, enum draft_text text, size_t max_len) {
    const struct text_ends *ends = &draft->texts[text];
    const char *field = draft_text_name(text);
    json_t *holder = draft_text_holder(draft, text);
    char key[32];
    (void)snprintf(key, sizeof key, "%s_ref", field);
    if (!text_ends_fit(ends, max_len) && !json_object_get(holder, key)) {
        scoped_json json_t *data = value_binary(ends->head, ends->head_len);
        const char *media_type = utf8_is_valid(ends->head, ends->head_len) ? "text/plain" : MEDIA_TYPE_BYTES;
        draft_add_ref(draft, holder, field, media_type, data, (int64_t)ends->head_len);
    }
    const json_t *ref = json_object_get(holder, key);
    scoped_text char *advice = value_get(ref, "cut_from") ? text_format("%s has only the first %lld", key,
                                                                        (long long)value_get_int(ref, "size", 0))
                                                          : text_format("see %s", key);
    json_object_set_new(holder, field, text_excerpt(ends, max_len, advice));
}

void draft_move(struct draft *draft, const char *field) {
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, json_object_get(draft->result, field), &text);
    json_object_del(draft->result, field);
    scoped_json json_t *data = value_binary(text.data, text.len);
    draft_add_ref(draft, draft->result, field, "application/json", data, (int64_t)text.len);
}

void draft_keep(struct draft *draft, struct payload *payload, const void *bytes, size_t len) {
    if (payload->data || draft->kept_bytes + len > INLINE_MAX_BYTES)
        return;
    draft->kept_bytes += len;
    payload->data = value_binary(bytes, len);
}

void payload_stored(struct payload *payload, const char *sha256, const char *uri, const char *url) {
    scoped_json json_t *place =
        value_pack("{sIssssss*}", "size", (json_int_t)payload->size, "sha256", sha256, "uri", uri, "url", url);
    json_object_update(payload->artifact, place);
    payload->settled = true;
}

void payload_failed(struct payload *payload, const char *name, const char *message) {
    if (payload->data) {
        size_t len;
        const char *bytes = value_bytes(payload->data, &len);
        char sha256[65];
        digest_sha256_hex(sha256, bytes, len);
        json_object_set_new(payload->artifact, "sha256", json_string(sha256));
        json_object_set_new(payload->artifact, "size", json_integer((json_int_t)len));
    }
    json_object_set_new(payload->artifact, "error", value_pack("{ssss}", "name", name, "message", message));
    payload->settled = true;
}

/* Takes the largest field out of the result. With all six out, what is left is under 200 KiB. */
static void shrink(struct draft *draft) {
    static const char *const movable[] = {"value", "artifacts"};
    size_t most = 0;
    const char *field = NULL;
    enum draft_text longest = TEXT_COUNT;
    for (size_t i = 0; i < COUNT_OF(movable); i++) {
        const json_t *value = json_object_get(draft->result, movable[i]);
        size_t size = value ? shape_largest_size(value) : 0;
        if (size > most) {
            most = size;
            field = movable[i];
        }
    }
    for (enum draft_text text = 0; text < TEXT_COUNT; text++) {
        const json_t *value = json_object_get(draft_text_holder(draft, text), draft_text_name(text));
        size_t size = json_string_length(value) > SHORT_TEXT_BYTES ? shape_largest_size(value) : 0;
        if (size > most) {
            most = size;
            longest = text;
        }
    }
    if (longest != TEXT_COUNT)
        draft_set_text(draft, longest, SHORT_TEXT_BYTES);
    else
        draft_move(draft, must((void *)field));
}

static void add_inline_data(struct draft *draft) {
    size_t used = shape_size(draft->encoding, draft->result) + FLEET_FIELDS_BYTES;
    size_t largest = shape_largest_size(draft->result);
    for (size_t i = 0; i < draft->count; i++) {
        const struct payload *payload = &draft->payloads[i];
        size_t len = 0;
        if (!value_bytes(payload->data, &len))
            continue;
        size_t in_json = (len + 2) / 3 * 4 + DATA_KEY_BYTES;
        size_t cost = draft->encoding == ENCODING_JSON ? in_json : len + DATA_KEY_BYTES;
        if (used + cost >= INLINE_MAX_BYTES || largest + in_json > RESULT_MAX_BYTES)
            continue;
        json_object_set(payload->artifact, "data", payload->data);
        used += cost;
        largest += in_json;
    }
}

bool draft_fit(struct draft *draft) {
    size_t count = draft->count;
    /* This upper bound is cheap, and saves encoding most results twice just to measure them. */
    bool small = shape_of(draft->result).most_bytes <= RESULT_MAX_BYTES;
    while (!small && draft->count == count && shape_largest_size(draft->result) > RESULT_MAX_BYTES)
        shrink(draft);
    if (draft->count > count)
        return false;
    if (count)
        add_inline_data(draft);
    return true;
}

void draft_clear(struct draft *draft) {
    for (size_t i = 0; i < draft->count; i++) {
        json_decref(draft->payloads[i].artifact);
        json_decref(draft->payloads[i].data);
    }
    free(draft->payloads);
    json_decref(draft->result);
    json_decref(draft->frame);
    *draft = (struct draft){0};
}
