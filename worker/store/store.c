#include <string.h>
#include <sys/param.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/outages.h"
#include "common/base/text.h"
#include "worker/offload/fetch.h"
#include "worker/store/credentials.h"
#include "worker/store/internal.h"

#define STORE_THREADS 16
#define CHECKPOINT_SUFFIX ".checkpoints"
#define ARTIFACT_MAX_SLACK_MS 60000
#define WATCH_INTERVAL_MS 1000
#define URI_MAX_BYTES 4096
#define EXPIRY_MIN_INTERVAL_MS 250
#define EXPIRY_MAX_INTERVAL_MS ((int64_t)3600 * 1000)

bool store_name_is_hash(const char *name) {
    return strspn(name, "0123456789abcdef") == 64 && !name[64];
}

bool store_key_is_own(const char *key) {
    const char *folder = text_after(strchrnul(key, '/'), "/" STORE_LAYOUT "/");
    const char *slash = folder ? strchr(folder, '/') : NULL;
    return slash && store_name_is_hash(slash + 1) &&
           (text_after(folder, STORE_EXECUTABLES "/") || (slash - folder == 2 && memcmp(folder, slash + 1, 2) == 0));
}

bool store_key_is_checkpoint(const char *key) {
    return text_after(key + strcspn(key, "./"), CHECKPOINT_SUFFIX "/");
}

int64_t store_artifact_slack_ms(const struct settings *settings) {
    int64_t ttl_ms = settings->artifact_ttl_ms;
    return ttl_ms > 0 ? MIN(ttl_ms / 4, ARTIFACT_MAX_SLACK_MS) : ARTIFACT_MAX_SLACK_MS;
}

void store_count_failure(const struct error *err) {
    if (err && err->kind != ERROR_INVALID && err->kind != ERROR_GONE)
        outages_count("store");
}

char *store_object_key(const char *namespace, const char *sha256) {
    return text_format("%s/" STORE_LAYOUT "/%.2s/%s", namespace, sha256, sha256);
}

char *store_checkpoint_space(const char *namespace) {
    return text_format("%s" CHECKPOINT_SUFFIX, namespace);
}

/* A checkpoint must outlast a live session, which can go for its idle timeout plus one job's timeout without saving. */
static int64_t checkpoint_life_ms(const struct settings *settings) {
    return MAX(settings->checkpoint_ttl_ms, settings->caps.idle_timeout_ms + settings->caps.timeout_ms);
}

int64_t store_checkpoint_slack_ms(const struct settings *settings) {
    return checkpoint_life_ms(settings) / 4;
}

char *store_uri_of(const struct store *store, const char *namespace, const char *sha256) {
    scoped_text char *key = store_object_key(namespace, sha256);
    return store->backend->ops->uri_of(store->backend, key);
}

char *store_key_of(const struct store *store, const char *namespace, const char *uri, struct error *err) {
    char *key = strlen(uri) <= URI_MAX_BYTES ? store->backend->ops->key_of(store->backend, uri) : NULL;
    size_t len = strlen(namespace);
    if (key && strncmp(key, namespace, len) == 0 && key[len] == '/' && text_is_plain_path(key))
        return key;
    free(key);
    scoped_text char *home = store->backend->ops->uri_of(store->backend, namespace);
    error_set(err, ERROR_INVALID, "it is not in this namespace's store: a uri must begin %s/ and have no `..`", home);
    return NULL;
}

char *store_signed_url(const struct store *store, const char *namespace, const char *uri, const char *media_type) {
    struct error ignored;
    scoped_text char *key = store->backend->ops->sign ? store_key_of(store, namespace, uri, &ignored) : NULL;
    return key ? store->backend->ops->sign(store->backend, key, media_type) : NULL;
}

/* It has its own copy of the settings, which need not outlive store_close(). */
struct expiry {
    struct store *store;
    int64_t age_ms, checkpoint_age_ms;
    size_t count;
    char *namespaces[];
};

static void expire_in(struct backend *backend, const char *namespace, int64_t age_ms) {
    struct error err;
    int64_t removed = 0;
    if (age_ms > 0 && backend->ops->expire(backend, namespace, age_ms, &removed, &err) < 0 && !*backend->stopping)
        log_warn("store_expiry_failed", "{ssss}", "namespace", namespace, "error", err.message);
    if (removed)
        log_info("store_expired", "{sssI}", "namespace", namespace, "objects", (long long)removed);
}

static void expire(void *arg) {
    struct expiry *expiry = arg;
    for (size_t i = 0; i < expiry->count; i++) {
        scoped_text char *namespace = expiry->namespaces[i], *checkpoints = store_checkpoint_space(namespace);
        expire_in(expiry->store->backend, namespace, expiry->age_ms);
        expire_in(expiry->store->backend, checkpoints, expiry->checkpoint_age_ms);
    }
}

static void on_expiry_due(uv_timer_t *timer);

static void on_expired(void *arg) {
    struct expiry *expiry = arg;
    struct store *store = expiry->store;
    int64_t wait_ms = (expiry->age_ms < expiry->checkpoint_age_ms ? expiry->age_ms : expiry->checkpoint_age_ms) / 4;
    wait_ms = wait_ms < EXPIRY_MIN_INTERVAL_MS ? EXPIRY_MIN_INTERVAL_MS : wait_ms;
    wait_ms = wait_ms > EXPIRY_MAX_INTERVAL_MS ? EXPIRY_MAX_INTERVAL_MS : wait_ms;
    if (!uv_is_closing((uv_handle_t *)&store->expiry))
        uv_timer_start(&store->expiry, on_expiry_due, (uint64_t)wait_ms, 0);
    free(expiry);
}

static void on_expiry_due(uv_timer_t *timer) {
    struct store *store = timer->data;
    const struct text_list *namespaces = &store->settings->namespaces;
    struct expiry *expiry = memory_zeroed(sizeof *expiry + namespaces->count * sizeof(char *));
    expiry->store = store;
    expiry->age_ms = store->settings->artifact_ttl_ms + store_artifact_slack_ms(store->settings);
    expiry->checkpoint_age_ms = checkpoint_life_ms(store->settings) + store_checkpoint_slack_ms(store->settings);
    for (; expiry->count < namespaces->count; expiry->count++)
        expiry->namespaces[expiry->count] = text_copy(namespaces->items[expiry->count]);
    threads_run(store->threads, expire, on_expired, expiry);
}

struct check {
    struct store *store;
    char *namespace;
};

static void run_check(void *arg) {
    struct check *check = arg;
    check->store->backend->ops->check(check->store->backend, check->namespace);
}

static void on_check_due(uv_timer_t *timer);

static void on_checked(void *arg) {
    struct check *check = arg;
    if (!uv_is_closing((uv_handle_t *)&check->store->watch))
        uv_timer_start(&check->store->watch, on_check_due, WATCH_INTERVAL_MS, 0);
    free(check->namespace);
    free(check);
}

static void on_check_due(uv_timer_t *timer) {
    struct store *store = timer->data;
    struct check *check = memory_zeroed(sizeof *check);
    *check = (struct check){store, text_copy(store->settings->namespaces.items[0])};
    threads_run(store->threads, run_check, on_checked, check);
}

void store_start_watch(struct store *store) {
    if (store->backend->ops->check)
        uv_timer_start(&store->watch, on_check_due, 0, 0);
}

const char *store_why_not_ready(const struct store *store) {
    return store->backend->credentials ? credentials_trouble(store->backend->credentials) : NULL;
}

const char *store_credentials_source(const struct store *store, bool *doomed) {
    struct credentials *credentials = store->backend->credentials;
    if (!credentials)
        return NULL;
    scoped_credentials struct aws_credentials keys = {0};
    credentials_peek(credentials, &keys);
    *doomed = keys.token && credentials_source(credentials)->kind == SOURCE_VARIABLES;
    return credential_source_name(credentials_source(credentials));
}

static struct backend *open_backend(const struct settings *settings, struct error *err) {
    const char *place = settings->store;
    if (place && strncmp(place, "s3://", 5) == 0)
        return s3_open(settings, err);
    scoped_text char *path = place ? url_file_path(place) : NULL;
    if (path)
        return directory_open(path, err);
    if (place && *place && !strstr(place, "://"))
        return directory_open(place, err);
    error_set(err, ERROR_INVALID, "it must be a directory or s3://BUCKET/PREFIX");
    return NULL;
}

struct store *store_open(uv_loop_t *loop, const struct settings *settings, struct error *err) {
    struct backend *backend = open_backend(settings, err);
    if (!backend) {
        error_wrap(err, "--store");
        err->kind = ERROR_INVALID;
        return NULL;
    }
    struct store *store = memory_zeroed(sizeof *store);
    *store = (struct store){.settings = settings, .backend = backend, .threads = threads_open(loop, STORE_THREADS)};
    backend->stopping = threads_stopping(store->threads);
    uv_timer_init(loop, &store->expiry);
    uv_timer_init(loop, &store->watch);
    store->expiry.data = store->watch.data = store;
    uv_unref((uv_handle_t *)&store->expiry);
    uv_unref((uv_handle_t *)&store->watch);
    return store;
}

void store_start_expiry(struct store *store) {
    if (store->settings->artifact_ttl_ms > 0)
        uv_timer_start(&store->expiry, on_expiry_due, 0, 0);
}

static void free_store(void *arg) {
    struct store *store = arg;
    store->backend->ops->close(store->backend);
    free(store);
}

static void on_timer_closed(uv_handle_t *timer) {
    struct store *store = timer->data;
    threads_close(store->threads, free_store, store);
}

void store_close(struct store *store) {
    uv_close((uv_handle_t *)&store->watch, NULL); /* The threads close in a later turn of the loop. */
    uv_close((uv_handle_t *)&store->expiry, on_timer_closed);
}
