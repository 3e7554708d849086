#include "worker/sandbox/e2b/e2b.h"

#include "common/base/log.h"
#include "common/base/memory.h"

#define NO_SANDBOXES "?metadata=" E2B_LABEL_ID "%3Dnone" /* A query that lists nothing. */

static void e2b_close(struct site *site) {
    e2b_account_free(&((struct e2b_site *)site)->account);
    free(site);
}

static struct site *e2b_open(struct backend_context *context, const char *address, struct error *err) {
    struct e2b_variables variables = {getenv("E2B_API_KEY"), getenv("E2B_DOMAIN"), getenv("E2B_API_URL"),
                                      getenv("E2B_SANDBOX_URL")};
    struct e2b_site *e2b = memory_zeroed(sizeof *e2b);
    e2b->site = (struct site){.backend = &e2b_backend, .context = context};
    if (e2b_account_read(&e2b->account, &variables, err) < 0) {
        e2b_close(&e2b->site);
        return NULL;
    }
    scoped_text char *identity = text_format("%s %s", e2b->account.api_url, e2b->account.key);
    backend_name_site(&e2b->site, identity);
    return &e2b->site;
}

static void on_key_tried(void *arg, const struct e2b_answer *answer, const struct error *failure) {
    struct error err;
    if (failure && answer->json && (answer->status == 401 || answer->status == 403))
        error_set(&err, ERROR_INVALID, "E2B_API_KEY was refused: %s", failure->message);
    else if (answer->status == 404 || (!failure && !json_is_array(answer->json)))
        error_set(&err, ERROR_SYSTEM, "what answers is not E2B's API: check E2B_API_URL and E2B_DOMAIN");
    else if (failure)
        err = *failure;
    else
        err.kind = 0;
    backend_call_end(arg, err.kind ? &err : NULL);
}

static void try_key(struct backend_call *call, const char *route, e2b_answered_fn *done) {
    scoped_text char *path = text_format("%s%s", route, NO_SANDBOXES);
    e2b_send((struct e2b_site *)call->site, &(struct e2b_request){.method = "GET", .path = path}, done, call);
}

static void on_v2_tried(void *arg, const struct e2b_answer *answer, const struct error *failure) {
    if (answer->status == 404)
        try_key(arg, "/sandboxes", on_key_tried);
    else
        on_key_tried(arg, answer, failure);
}

static void e2b_prepare(struct site *site, done_fn *done, void *arg) {
    try_key(backend_call_open(site, done, arg), "/v2/sandboxes", on_v2_tried);
}

/* A rate limit, or an older server's lack of the route, still shows that the API is there. */
static void on_probed(void *arg, const struct e2b_answer *answer, const struct error *err) {
    backend_call_end(arg, answer->status == 404 || answer->status == 429 ? NULL : err);
}

static void e2b_probe(struct site *site, done_fn *done, void *arg) {
    struct e2b_request request = {.method = "GET", .path = "/v2/sandboxes" NO_SANDBOXES, .single_try = true};
    e2b_send((struct e2b_site *)site, &request, on_probed, backend_call_open(site, done, arg));
}

struct extension {
    struct backend_call *call;
    struct sandbox_ref ref;
    int64_t lifetime_ms;
};

static void on_extended(void *arg, const json_t *sandbox, int64_t left_ms, const struct error *err) {
    struct extension *extension = arg;
    if (!err && left_ms + E2B_CLOCK_SLACK_MS < extension->lifetime_ms)
        log_warn("e2b_run_limit", "{ssss}", "sandbox", extension->ref.id, "ends_at", value_get_text(sandbox, "endAt"));
    backend_call_end(extension->call, err);
    free(extension);
}

static void e2b_extend_life(struct site *site, const struct sandbox_ref *ref, int64_t lifetime_ms, done_fn *done,
                            void *arg) {
    struct extension *extension = memory_zeroed(sizeof *extension);
    *extension = (struct extension){backend_call_open(site, done, arg), *ref, lifetime_ms};
    e2b_extend((struct e2b_site *)site, ref->handle, lifetime_ms, on_extended, extension);
}

/* A ref has no handle if its maker died before E2B answered. */
static void e2b_destroy(struct site *site, const struct sandbox_ref *ref, done_fn *done, void *arg) {
    scoped_json json_t *labels = value_pack("{ss}", E2B_LABEL_ID, ref->id);
    if (ref->handle[0])
        e2b_kill((struct e2b_site *)site, ref->handle, done, arg);
    else
        e2b_kill_labelled((struct e2b_site *)site, labels, done, arg);
}

static void e2b_list_fleet(struct site *site, const char *fleet, const char *namespace, site_listed_fn *listed,
                           void *arg) {
    scoped_json json_t *labels = value_pack("{ssss}", E2B_LABEL_FLEET, fleet, E2B_LABEL_NAMESPACE, namespace);
    e2b_list((struct e2b_site *)site, labels, listed, arg);
}

const struct backend e2b_backend = {
    .name = "e2b",
    .open = e2b_open,
    .prepare = e2b_prepare,
    .create = e2b_create,
    .connect = e2b_connect,
    .extend = e2b_extend_life,
    .destroy = e2b_destroy,
    .list = e2b_list_fleet,
    .close = e2b_close,
    .probe = e2b_probe,
    .probe_interval_ms = 2000,
    .remedy = "check E2B_API_KEY, and that --image names a template of that account",
};
