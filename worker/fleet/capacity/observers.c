#include "worker/fleet/capacity/observers.h"

#include <assert.h>
#include <string.h>
#include <uthash.h>
#include <utlist.h>

#include "common/base/clock.h"

#define UNUSED_MAX_MS 30000

struct shared_link {
    struct observers *all;
    char sandbox_id[sizeof((struct sandbox_ref){0}).id];
    struct link *link;
    bool ready;
    bool has_hosts; /* Its programs reach them through this link if the owner is gone. */
    struct observer *observers;
    int64_t used_at_ms;
    UT_hash_handle hh;
};

struct observers {
    const struct tenant *tenant;
    void (*called)(void *arg);
    void *arg;
    struct shared_link *links; /* By sandbox. */
};

struct observers *observers_open(const struct tenant *tenant, void (*called)(void *arg), void *arg) {
    struct observers *all = memory_zeroed(sizeof *all);
    *all = (struct observers){.tenant = tenant, .called = called, .arg = arg};
    return all;
}

void observers_close(struct observers *all) {
    assert(!all->links);
    free(all);
}

static void disconnect(struct shared_link *shared, const struct error *why) {
    HASH_DEL(shared->all->links, shared); /* First, so that a hook that attaches again gets a new link. */
    for (struct observer *observer; (observer = shared->observers);) {
        observer_detach(observer);
        observer->hooks->broken(observer->owner, why);
    }
    link_close(shared->link);
    free(shared);
}

static void on_ready(void *arg) {
    struct shared_link *shared = arg;
    const struct observers *all = shared->all;
    shared->ready = true;
    for (struct observer *observer = shared->observers; observer;) {
        if (!observer->awaits_link) {
            observer = observer->next;
            continue;
        }
        observer->awaits_link = false;
        observer->hooks->ready(observer->owner);
        observer = shared->observers; /* The hook may have attached or detached any of them. */
    }
    all->called(all->arg);
}

static void on_broken(void *arg, const struct error *err) {
    struct shared_link *shared = arg;
    const struct observers *all = shared->all;
    disconnect(shared, err);
    all->called(all->arg);
}

static struct shared_link *find(const struct observers *all, const char *sandbox_id) {
    struct shared_link *shared;
    HASH_FIND_STR(all->links, sandbox_id, shared);
    return shared;
}

bool observer_attach(struct observers *all, struct observer *observer, const struct sandbox_ref *ref,
                     const json_t *options) {
    static const struct link_hooks hooks = {.ready = on_ready, .broken = on_broken};
    assert(!observer->shared);
    struct shared_link *shared = find(all, ref->id);
    if (!shared) {
        struct link_hello hello = {.options = options, .observer = true, .secret = all->tenant->secret};
        shared = memory_zeroed(sizeof *shared);
        shared->all = all;
        shared->has_hosts = value_get(options, "hosts");
        memcpy(shared->sandbox_id, ref->id, sizeof shared->sandbox_id);
        shared->link = link_open(all->tenant->context->io.sandboxes, ref, &hello, &hooks, shared);
        HASH_ADD_STR(all->links, sandbox_id, shared);
    }
    observer->shared = shared;
    observer->awaits_link = !shared->ready;
    DL_APPEND(shared->observers, observer);
    return shared->ready;
}

struct link *observer_link(const struct observer *observer) {
    assert(observer->shared && observer->shared->ready);
    return observer->shared->link;
}

void observer_detach(struct observer *observer) {
    struct shared_link *shared = observer->shared;
    if (!shared)
        return;
    DL_DELETE(shared->observers, observer);
    shared->used_at_ms = clock_steady_ms();
    observer->shared = NULL;
}

void observers_tick(struct observers *all) {
    struct shared_link *shared, *next;
    HASH_ITER (hh, all->links, shared, next)
        if (!shared->observers && !shared->has_hosts && clock_steady_ms() - shared->used_at_ms >= UNUSED_MAX_MS)
            disconnect(shared, NULL);
}

void observers_forget_destroyed(struct observers *all, const char *sandbox_id) {
    struct shared_link *shared = find(all, sandbox_id);
    if (shared)
        disconnect(shared, &(struct error){ERROR_GONE, "the sandbox was destroyed"});
}

void observers_disconnect_all(struct observers *all, const struct error *why) {
    while (all->links)
        disconnect(all->links, why);
}
