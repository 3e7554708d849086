/* Creates a sandbox: a writable session with the account `user`, the metadata as labels and the timeout as a deadline.
 */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/wire/digest.h"
#include "worker/gateway/e2b/routes.h"
#include "worker/gateway/scope.h"

#define OLD_DEFAULT_TIMEOUT_S 15

/* Returns whether the template is an alias, and sets *image to what it stands for. NULL is the fleet's default image. A
 * template that is no alias is itself the image. */
static bool find_image(const struct settings *settings, const char *template, const char **image) {
    for (size_t i = 0; i < settings->e2b_templates.count; i++) {
        const char *rest = text_after(settings->e2b_templates.items[i], template);
        if (rest && rest == strchr(settings->e2b_templates.items[i], '=')) {
            *image = rest + 1;
            return true;
        }
    }
    bool is_default = strcmp(template, "base") == 0 || strcmp(template, "code-interpreter-v1") == 0;
    *image = is_default ? NULL : template;
    return is_default;
}

void e2b_route_alias(struct request *request) {
    const char *image;
    if (find_image(request->gateway->settings, request->path, &image))
        e2b_answer(request, value_pack("{sssb}", "templateID", request->path, "public", false));
    else
        exchange_fail(request->exchange, 404, "NotFound", "--e2b-templates has no such alias");
}

static bool is_stated(const json_t *value) {
    return value && !json_is_false(value) && (!json_is_array(value) || json_array_size(value)) &&
           (!json_is_object(value) || json_object_size(value));
}

/* Refuses the features that we lack. If they were ignored, the caller would rely on them without having them. */
static int check_offered(const json_t *body, struct error *err) {
    static const char *const fields[] = {"volumeMounts", "mcp", "iam", "pausedRetentionSeconds"};
    static const char *const of_network[] = {"rules", "egressProxy", "maskRequestHost", "dnsServers", "httpsPorts"};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (is_stated(value_get(body, fields[i])))
            return error_set(err, ERROR_INVALID, "sandfleet does not offer %s", fields[i]);
    for (size_t i = 0; i < COUNT_OF(of_network); i++)
        if (is_stated(value_get(value_get(body, "network"), of_network[i])))
            return error_set(err, ERROR_INVALID, "sandfleet does not offer network.%s", of_network[i]);
    if (json_is_false(value_get(value_get(body, "network"), "exposeLocalhostPorts")))
        return error_set(err, ERROR_INVALID, "sandfleet does not offer network.exposeLocalhostPorts=false");
    if (json_is_false(value_get(body, "autoPauseMemory")))
        return error_set(err, ERROR_INVALID, "sandfleet does not offer a pause without memory (autoPauseMemory=false)");
    return 0;
}

/* The fields that pass into the job unchanged are checked there. */
static int check_fields(const json_t *body, struct error *err) {
    static const char *const maps[] = {"metadata", "envVars", "network", "autoResume"};
    const json_t *internet = value_get(body, "allow_internet_access");
    const json_t *public = value_get(value_get(body, "network"), "allowPublicTraffic");
    const char *template = value_get_text(body, "templateID"), *name;
    if (!template || !*template)
        return error_set(err, ERROR_INVALID, "templateID: is required");
    if ((internet && !json_is_boolean(internet)) || (public && !json_is_boolean(public)))
        return error_set(err, ERROR_INVALID, "allow_internet_access and allowPublicTraffic must be true or false");
    for (size_t i = 0; i < COUNT_OF(maps); i++)
        if (value_get(body, maps[i]) && !json_is_object(value_get(body, maps[i])))
            return error_set(err, ERROR_INVALID, "%s: must be an object", maps[i]);
    json_t *value;
    json_object_foreach (value_get(body, "metadata"), name, value)
        if (text_after(name, E2B_LABEL_PREFIX))
            return error_set(err, ERROR_INVALID, "metadata: names that begin with " E2B_LABEL_PREFIX " are reserved");
    return 0;
}

/* A rule that denies some addresses cannot be enforced on a whole network, so it leaves only the allowed hosts. */
static bool wants_internet(const json_t *body) {
    return !json_is_false(value_get(body, "allow_internet_access")) &&
           !is_stated(value_get(value_get(body, "network"), "denyOut"));
}

static json_t *options_of(const struct request *request, bool with_network) {
    const json_t *body = request->kept;
    json_t *hosts = value_get(value_get(body, "network"), "allowOut");
    json_t *env = value_pack("{ssss}", "USER", E2B_DEFAULT_USER, "LOGNAME", E2B_DEFAULT_USER);
    json_object_update(env, value_get(body, "envVars"));
    const char *image;
    find_image(request->gateway->settings, value_get_text(body, "templateID"), &image);
    return value_pack("{sbssss ss* so sO*sO* sbsO*}", "writable", true, "run_as", E2B_DEFAULT_USER, "workdir",
                      "/home/" E2B_DEFAULT_USER, "image", image, "env", env, "cpus", value_get(body, "cpuCount"),
                      "memory_mb", value_get(body, "memoryMB"), "network", with_network, "hosts",
                      !with_network && is_stated(hosts) ? hosts : NULL);
}

static json_t *labels_of(const json_t *body, double timeout_s) {
    json_t *labels = value_pack("{sO}", E2B_LABEL_TEMPLATE, value_get(body, "templateID"));
    json_object_update(labels, value_get(body, "metadata"));
    if (value_get_flag(value_get(body, "autoResume"), "enabled"))
        json_object_set_new(
            labels, E2B_LABEL_AUTO_RESUME,
            json_sprintf("%.0f", timeout_s > E2B_DEFAULT_TIMEOUT_S ? timeout_s : E2B_DEFAULT_TIMEOUT_S));
    return labels;
}

static void answer(struct request *request, const char *template) {
    scoped_json json_t *sandbox = e2b_describe_access(request, request->e2b->id, template);
    request_send(request, 201, sandbox);
}

static void on_earlier_sandbox(struct request *request, json_t *session) {
    answer(request, e2b_template_of(session));
}

static void on_earlier_job(void *arg, json_t *found, const struct error *err) {
    struct request *request = arg;
    if (!request_redis_answered(request, err))
        return;
    json_t *job = value_get(found, "job"), *caption = value_get(job, "caption");
    scope_strip_field(request->identity, caption, "session");
    const char *id = value_get_text(caption, "session");
    if (!id || !e2b_id_is_valid(id) || !value_has_text(value_get(job, "result"), "status", "ok")) {
        exchange_fail(request->exchange, 409, "Conflict",
                      "an earlier request with this Idempotency-Key has no sandbox yet");
        return;
    }
    memcpy(request->e2b->id, id, E2B_ID_SIZE);
    e2b_find(request, on_earlier_sandbox);
}

/* NULL without an Idempotency-Key. A repeat has the same job id and another session, so the queue refuses it. */
static char *job_id(const struct request *request) {
    const char *key = exchange_header(request->exchange, "Idempotency-Key");
    char digest[65];
    digest_sha256_hex(digest, key ? key : "", key ? strlen(key) : 0);
    return key ? text_format("e2b-create-%s", digest) : NULL;
}

static void open_session(struct request *request, bool with_network);

/* Only the workers know what the operator allows, and a refusal names the option. */
static void on_opened(struct request *request, const struct client_reply *result) {
    const char *template = value_get_text(request->kept, "templateID");
    const char *message = value_get_text(value_get(result->body, "error"), "message");
    const char *refusal = message && value_has_text(result->body, "status", "rejected") ? message : "";
    scoped_text char *id = job_id(request);
    if (text_after(refusal, "sandbox.network:") && value_get_flag(value_get(request->e2b->job, "sandbox"), "network")) {
        open_session(request, false);
    } else if (text_after(refusal, "sandbox.image:")) {
        exchange_fail(request->exchange, 404, "NotFound", "template '%.200s' not found: %s", template, refusal);
    } else if (id && e2b_has_error(result, "IdConflict")) {
        scoped_text char *scoped = scope_id(request->identity, id);
        request->query =
            view_job(request->gateway->dispatcher->view, request->identity->namespace, scoped, on_earlier_job, request);
    } else if (!e2b_refuse_failure(request, result)) {
        answer(request, template);
    }
}

static void open_session(struct request *request, bool with_network) {
    const json_t *body = request->kept;
    bool is_old = !text_after(exchange_path(request->exchange), "/v2/");
    double timeout_s;
    if (!e2b_read_seconds(request, body, "timeout", is_old ? OLD_DEFAULT_TIMEOUT_S : E2B_DEFAULT_TIMEOUT_S, &timeout_s))
        return;
    scoped_text char *id = job_id(request);
    e2b_submit(request,
               value_pack("{ss*sssb sososfss}", "id", id, "op", "open", "continues", false, "sandbox",
                          options_of(request, with_network), "labels", labels_of(body, timeout_s), "deadline_s",
                          timeout_s, "on_deadline", value_get_flag(body, "autoPause") ? "suspend" : "close"),
               on_opened);
}

static void create(struct request *request, json_t *body) {
    struct error err;
    bool is_public = !json_is_false(value_get(value_get(body, "network"), "allowPublicTraffic"));
    e2b_id_make(request->e2b->id, request->identity, is_public, clock_wall_ms());
    if (check_fields(body, &err) < 0)
        exchange_fail(request->exchange, 400, "BadRequest", "%s", err.message);
    else if (check_offered(body, &err) < 0)
        exchange_fail(request->exchange, 501, "NotOffered", "%s", err.message);
    else
        open_session(request, wants_internet(body));
}

void e2b_route_create(struct request *request) {
    if (request_needs_redis(request))
        e2b_read(request, create);
}
