#include "common/wire/reply.h"

#include <string.h>

json_t *result_failure(const char *status, const char *name, const char *message) {
    return value_pack("{sss{ssso}}", "status", status, "error", "name", name, "message",
                      value_text(message, strlen(message)));
}

static json_t *envelope(const struct job *job, const char *type) {
    return value_pack("{sissssss?sO?}", "v", PROTOCOL_VERSION, "type", type, "id", job->id, "session", job->session,
                      "meta", job->meta);
}

static json_int_t text_size(const json_t *result, const char *field) {
    return (json_int_t)json_string_length(value_get(result, field));
}

/* Fields keep the defaults' order, and a null leaves the default. */
static void overlay(json_t *defaults, const json_t *given) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)given, key, value) {
        json_t *usual = json_object_get(defaults, key);
        if (json_is_object(usual) && json_is_object(value))
            overlay(usual, value);
        else if (!json_is_null(value))
            json_object_set_nocheck(defaults, key, value);
    }
}

void reply_encode_result(const struct job *job, const json_t *result, struct buffer *out) {
    scoped_json json_t *reply = envelope(job, "result");
    scoped_json json_t *fields = value_pack(
        "{sn ssss sIsI sn sf sn s[] sn sb s{snsnsn} s{snsnsnsnsnsi}}", "status", "stdout", "", "stderr", "",
        "stdout_bytes", text_size(result, "stdout"), "stderr_bytes", text_size(result, "stderr"), "exit_code",
        "execution_time", 0.0, "error", "artifacts", "session_state", "interpreter_lost", false, "metrics", "queued_ms",
        "cpu_ms", "peak_memory_mb", "ran_on", "worker", "backend", "image", "sandbox", "interpreter", "attempt", 0);
    overlay(fields, result);
    json_object_update_missing(reply, fields);
    codec_encode(job->encoding, reply, out);
}

void reply_encode_event(const struct job *job, const json_t *event, struct buffer *out) {
    scoped_json json_t *reply = envelope(job, value_get_text(event, "type"));
    json_object_update_missing(reply, (json_t *)event);
    codec_encode(job->encoding, reply, out);
}
