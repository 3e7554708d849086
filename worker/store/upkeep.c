/* The functions of store.h that renew one object, so that it does not expire, or delete it. The work runs on a
 * thread. */
#include <string.h>

#include "common/base/memory.h"
#include "worker/store/internal.h"

struct change {
    struct backend *backend;
    int (*apply)(struct backend *self, const char *key, struct error *err);
    char *key; /* NULL if the uri was refused. */
    bool failed;
    struct error err;
    done_fn *done;
    void *arg;
};

static void work(void *arg) {
    struct change *change = arg;
    change->failed = !change->key || change->apply(change->backend, change->key, &change->err) < 0;
}

static void on_changed(void *arg) {
    struct change *change = arg;
    store_count_failure(change->failed ? &change->err : NULL);
    change->done(change->arg, change->failed ? &change->err : NULL);
    free(change->key);
    free(change);
}

/* What callers put in the store themselves is not ours to change. */
static char *own_key_of(struct store *store, const char *namespace, const char *uri, struct error *err) {
    scoped_text char *key = store_key_of(store, namespace, uri, err);
    if (!key)
        return NULL;
    const char *name = strrchr(key, '/') + 1;
    scoped_text char *own = store_object_key(namespace, name);
    if (store_name_is_hash(name) && strcmp(key, own) == 0)
        return text_copy(key);
    error_set(err, ERROR_INVALID, "it is not an object that the store has named");
    return NULL;
}

static void start(struct store *store, const char *namespace, const char *uri, struct change order) {
    struct change *change = memory_zeroed(sizeof *change);
    *change = order;
    change->backend = store->backend;
    change->key = own_key_of(store, namespace, uri, &change->err);
    threads_run(store->threads, work, on_changed, change);
}

void store_renew(struct store *store, const char *namespace, const char *uri, done_fn *done, void *arg) {
    start(store, namespace, uri, (struct change){.apply = store->backend->ops->renew, .done = done, .arg = arg});
}

void store_delete(struct store *store, const char *namespace, const char *uri, done_fn *done, void *arg) {
    start(store, namespace, uri, (struct change){.apply = store->backend->ops->remove, .done = done, .arg = arg});
}
