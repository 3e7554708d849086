#include "common/wire/job.h"

#include <string.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/digest.h"
#include "common/wire/job/fields.h"
#include "common/wire/job/paths.h"

/* The fields that a rejected job keeps, so that the reply can reach the caller and the audit record can name the
 * caller. */
static const char *const envelope[] = {"id", "session", "user", "reply_to", "meta", "op", NULL};

static int read_op(struct job *job, struct error *err) {
    const json_t *op = value_get(job->body, "op");
    if (!op || op_read(job->body, &job->op))
        return 0;
    scoped_buffer struct buffer known = {0};
    for (enum op each = 0; each < OP_COUNT; each++)
        buffer_printf(&known, "%s%s", each ? ", " : "", op_name(each));
    if (!value_is_text(op))
        return error_set(err, ERROR_INVALID, "op: must be text, one of %s", known.data);
    return error_set(err, ERROR_INVALID, "op: must be one of %s, not \"%.64s\"", known.data, json_string_value(op));
}

static int check_route(const struct job *job, const struct job_source *source, struct error *err) {
    bool control = op_is_for_control(job->body);
    if (control != source->control)
        return error_set(err, ERROR_INVALID, "op: %s%s belongs on the topic %s.%s", op_name(job->op),
                         value_get_flag(job->body, "concurrent") ? " with concurrent" : "", source->namespace,
                         control ? "control" : "jobs");
    const char *session = value_get_text(job->body, "session");
    if (session && !op_traits(job->op)->signal &&
        (source->key_len != strlen(session) || memcmp(source->key, session, source->key_len) != 0))
        return error_set(err, ERROR_INVALID, "session: the record's key must be \"%s\", but %s", session,
                         source->key_len ? "is another" : "it has none");
    return 0;
}

static int check(struct job *job, const struct job_source *source, struct error *err) {
    /* First, since a later version's job would fail on one of its new fields and hide the cause. */
    if (value_get(job->body, "v") && job_field_normalise(job->body, "v", job->encoding, source->namespace, err) < 0)
        return -1;
    if (read_op(job, err) < 0)
        return -1;
    if (job_fields_normalise(job->body, job->op, job->encoding, source->namespace, err) < 0)
        return -1;
    return check_route(job, source, err);
}

/* MessagePack scalars, with each map's keys in order and containers between bytes that begin no scalar. Stored hashes
 * outlive a worker, so this form must not change within a protocol version. */
static void append_canonical(struct buffer *out, json_t *value, bool top) {
    size_t index, count = 0;
    const char *key;
    json_t *item;
    if (!json_is_array(value) && !json_is_object(value)) {
        codec_encode(ENCODING_MSGPACK, value, out);
        return;
    }
    buffer_append(out, json_is_array(value) ? "\x90" : "\x80", 1);
    json_array_foreach (value, index, item)
        append_canonical(out, item, false);
    if (json_object_size(value)) {
        const char **keys = (const char **)memory_zeroed(json_object_size(value) * sizeof *keys);
        json_object_foreach (value, key, item)
            if (!top || job_field_is_content(key, item))
                keys[count++] = key;
        qsort((void *)keys, count, sizeof *keys, text_compare);
        for (size_t i = 0; i < count; i++) {
            buffer_append(out, keys[i], strlen(keys[i]) + 1);
            append_canonical(out, json_object_get(value, keys[i]), false);
        }
        free((void *)keys);
    }
    buffer_append(out, "\xC1", 1);
}

static void fill_envelope(struct job *job) {
    job->id = value_get_text(job->body, "id");
    job->session = value_get_text(job->body, "session");
    job->user = value_get_text(job->body, "user");
    job->reply_to = value_get_text(job->body, "reply_to");
    job->meta = value_get(job->body, "meta");
}

static void fill_valid(struct job *job) {
    fill_envelope(job);
    job->sandbox = value_get(job->body, "sandbox");
    job->continues = value_get_flag(job->body, "continues") || op_traits(job->op)->never_creates;
    job->concurrent = op_is_concurrent(job->body);
    job->restart_if_lost = value_has_text(job->body, "if_lost", "restart");
    job->timeout_ms = (int64_t)(json_number_value(value_get(job->body, "timeout_s")) * 2000 + 1) / 2;
    const char *expires_at = value_get_text(job->body, "expires_at");
    if (expires_at)
        clock_parse(expires_at, &job->expires_at_ms);
    scoped_buffer struct buffer canonical = {0};
    scoped_json json_t *hashed = job_paths_made_relative(job->body);
    append_canonical(&canonical, hashed, true);
    digest_sha256_hex(job->hash, canonical.data, canonical.len);
}

/* Leaves only the valid part of the envelope, so that a rejected record holds no memory and nothing unchecked. */
static void keep_envelope(struct job *job, const char *namespace) {
    struct error ignored;
    scoped_json json_t *whole = job->body;
    bool op_known = read_op(job, &ignored) == 0;
    job->body = must(json_object());
    for (const char *const *name = envelope; *name; name++)
        if (json_object_set(job->body, *name, value_get(whole, *name)) == 0 &&
            job_field_normalise(job->body, *name, job->encoding, namespace, &ignored) < 0)
            json_object_del(job->body, *name);
    if (!op_known)
        json_object_del(job->body, "op");
    fill_envelope(job);
}

static json_t *decode(enum encoding encoding, const struct job_source *source, struct error *err) {
    if (source->value_len > RECORD_MAX_BYTES) {
        error_set(err, ERROR_INVALID, "the record has %zu bytes, over the limit of %zu (900 KiB)", source->value_len,
                  RECORD_MAX_BYTES);
        return NULL;
    }
    scoped_json json_t *body = codec_decode(encoding, source->value, source->value_len, err);
    if (json_is_object(body))
        return json_incref(body);
    if (body)
        error_set(err, ERROR_INVALID, "a job must be one JSON object, or one MessagePack map whose keys are text");
    return NULL;
}

enum job_reading job_read(struct job *job, const struct job_source *source, struct error *err) {
    *job = (struct job){.encoding = codec_detect(source->value, source->value_len), .expires_at_ms = INT64_MAX};
    job->body = decode(job->encoding, source, err);
    if (!job->body) {
        job->body = codec_salvage(job->encoding, source->value, source->value_len, envelope);
    } else if (!value_get(job->body, "id")) {
        error_set(err, ERROR_INVALID, "id: required");
    } else if (job_field_normalise(job->body, "id", job->encoding, source->namespace, err) == 0 &&
               check(job, source, err) == 0) {
        fill_valid(job);
        return JOB_VALID;
    }
    keep_envelope(job, source->namespace);
    return job->id ? JOB_REJECTED : JOB_UNREADABLE;
}

int job_level(const struct job *job) {
    bool is_level_2 =
        op_traits(job->op)->is_level_2 || job_fields_are_level_2(job->body) || job_paths_leave_workspace(job->body);
    return is_level_2 ? 2 : 1;
}

void job_clear(struct job *job) {
    json_decref(job->body);
    *job = (struct job){0};
}
