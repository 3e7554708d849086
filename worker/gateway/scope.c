#include "worker/gateway/scope.h"

#include <openssl/crypto.h>
#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/wire/digest.h"

#define SIGNATURE_DIGITS 32

char *scope_session(const struct identity *identity, const char *session) {
    return text_format("%s%s%s", identity->user, *identity->user ? "/" : "", session);
}

char *scope_id(const struct identity *identity, const char *id) {
    char *scoped = scope_session(identity, id), hash[65];
    if (strlen(scoped) <= NAME_MAX_BYTES || !*identity->user)
        return scoped;
    free(scoped);
    digest_sha256_hex(hash, id, strlen(id));
    return text_format("%s#%s", identity->user, hash);
}

static const char *strip(const struct identity *identity, const char *name) {
    size_t len = strlen(identity->user);
    return len && strncmp(name, identity->user, len) == 0 && name[len] == '/' ? name + len + 1 : name;
}

static void sign(char out[SIGNATURE_DIGITS + 1], const struct identity *identity, const char *uri, size_t len) {
    unsigned char digest[DIGEST_BYTES];
    keys_sign(digest, identity->secret, uri, len);
    hex_encode(out, digest, SIGNATURE_DIGITS / 2);
}

char *scope_sign_uri(const struct identity *identity, const char *uri) {
    char signature[SIGNATURE_DIGITS + 1];
    sign(signature, identity, uri, strlen(uri));
    return *identity->user ? text_format("%s#%s", uri, signature) : text_copy(uri);
}

char *scope_verify_uri(const struct identity *identity, const char *uri) {
    if (!*identity->user)
        return text_copy(uri);
    const char *mark = strrchr(uri, '#');
    if (!mark || strlen(mark + 1) != SIGNATURE_DIGITS)
        return NULL;
    char expected[SIGNATURE_DIGITS + 1];
    sign(expected, identity, uri, (size_t)(mark - uri));
    return CRYPTO_memcmp(expected, mark + 1, SIGNATURE_DIGITS) ? NULL : memory_copy(uri, (size_t)(mark - uri));
}

static json_t *take_text(char *text) {
    json_t *value = must(json_string(text));
    free(text);
    return value;
}

static json_t *session_value(const struct identity *identity, const char *field, const char *name, struct error *err) {
    size_t most = NAME_MAX_BYTES - strlen(identity->user) - 1;
    if (strlen(name) <= most)
        return take_text(scope_session(identity, name));
    error_set(err, ERROR_INVALID, "%s: with this key, a session's name is at most %zu bytes", field, most);
    return NULL;
}

int scope_job(const struct identity *identity, json_t *job, const struct job *read, struct error *err) {
    if (!*identity->user)
        return 0;
    const char *target = value_get_text(read->body, "target");
    json_object_set_new(job, "user", json_string(identity->user));
    json_object_set_new(job, "id", take_text(scope_id(identity, read->id)));
    if (target)
        json_object_set_new(job, "target", take_text(scope_id(identity, target)));
    /* A program's name defaults to its job's id. State the name, so that it comes from the user's id and not the scoped
     * one. */
    if (read->op == OP_SPAWN || read->op == OP_WATCH)
        json_object_set(job, "process", value_get(read->body, "process"));
    if (read->session && json_object_set_new(job, "session", session_value(identity, "session", read->session, err)))
        return -1;
    size_t i;
    json_t *item;
    json_array_foreach (value_get(read->body, "into"), i, item)
        if (json_array_set_new(value_get(job, "into"), i,
                               session_value(identity, "into", json_string_value(item), err)))
            return -1;
    json_array_foreach (value_get(job, "files"), i, item) {
        const char *uri = value_get_text(item, "uri");
        char *opened = uri ? scope_verify_uri(identity, uri) : NULL;
        if (opened)
            json_object_set_new(item, "uri", take_text(opened));
        else if (uri)
            return error_set(err, ERROR_GONE, "files[%zu].uri: give it whole, as it came to this key", i);
    }
    return 0;
}

static void sign_artifact(const struct identity *identity, json_t *artifact) {
    const char *uri = value_get_text(artifact, "uri");
    if (uri)
        json_object_set_new(artifact, "uri", take_text(scope_sign_uri(identity, uri)));
}

void scope_strip_field(const struct identity *identity, json_t *map, const char *field) {
    const char *name = value_get_text(map, field);
    if (name)
        json_object_set_new(map, field, json_string(strip(identity, name)));
}

/* Signs uris only in the fields where the worker puts artifacts. The user controls `value` and `meta`, and could
 * otherwise get any uri signed by putting it there. */
static void rewrite(const struct identity *identity, json_t *reply) {
    static const char *const refs[] = {"stdout_ref", "stderr_ref", "value_ref", "repr_ref", "artifacts_ref"};
    scope_strip_field(identity, reply, "id");
    scope_strip_field(identity, reply, "session");
    size_t i;
    json_t *artifact;
    json_array_foreach (value_get(reply, "artifacts"), i, artifact)
        sign_artifact(identity, artifact);
    for (i = 0; i < COUNT_OF(refs); i++)
        sign_artifact(identity, value_get(reply, refs[i]));
    sign_artifact(identity, value_get(value_get(reply, "error"), "traceback_ref"));
}

void scope_reply(const struct identity *identity, json_t *reply, const char *id, bool is_history) {
    if (!*identity->user)
        return;
    rewrite(identity, reply);
    json_object_set_new(reply, "id", json_string(id));
    size_t i;
    json_t *entry;
    json_array_foreach (is_history ? value_get(reply, "value") : NULL, i, entry)
        rewrite(identity, entry);
}
