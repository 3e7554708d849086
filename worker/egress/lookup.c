#include "worker/egress/lookup.h"

#include <assert.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "worker/offload/threads.h"

#define RUNNING_MAX 64
#define RUNNING_MAX_FOR_ASKER 4
#define RUNNING_MAX_FOR_DOMAIN 8

struct lookups {
    struct threads *threads;
    struct lookup *running, *waiting;
};

struct lookup {
    struct lookups *all;
    uint64_t asker;
    const char *domain; /* The name's last two labels. */
    looked_up_fn *done; /* NULL once cancelled. */
    void *arg;
    bool started;
    struct lookup *prev, *next;

    /* For the thread. */
    struct host host;
    struct address addresses[LOOKUP_MAX_ADDRESSES];
    size_t count;
    int code;
};

static void resolve(void *arg) {
    struct lookup *lookup = arg;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found = NULL;
    char *name = lookup->host.name, port[8];
    if (*name == '[')
        *strchrnul(++name, ']') = '\0';
    hints.ai_flags |= lookup->host.is_address ? AI_NUMERICHOST : 0;
    (void)snprintf(port, sizeof port, "%d", lookup->host.port);
    lookup->code = getaddrinfo(name, port, &hints, &found);
    for (const struct addrinfo *each = found; each && lookup->count < LOOKUP_MAX_ADDRESSES; each = each->ai_next) {
        if (each->ai_family != AF_INET && each->ai_family != AF_INET6)
            continue;
        struct address *address = &lookup->addresses[lookup->count++];
        address->len = each->ai_addrlen;
        memcpy(&address->v6, each->ai_addr, each->ai_addrlen);
    }
    if (found)
        freeaddrinfo(found);
}

static void on_resolved(void *arg);

static void start_if_there_is_room(struct lookup *lookup) {
    struct lookups *all = lookup->all;
    const struct lookup *other;
    int total = 0, askers = 0, domains = 0;
    DL_FOREACH (all->running, other) {
        total++;
        askers += other->asker == lookup->asker;
        domains += strcmp(other->domain, lookup->domain) == 0;
    }
    if (total == RUNNING_MAX || askers == RUNNING_MAX_FOR_ASKER || domains == RUNNING_MAX_FOR_DOMAIN)
        return;
    lookup->started = true;
    DL_DELETE(all->waiting, lookup);
    DL_APPEND(all->running, lookup);
    threads_run(all->threads, resolve, on_resolved, lookup);
}

static void finish(void *arg) {
    struct lookup *lookup = arg;
    if (lookup->done)
        lookup->done(lookup->arg, lookup->addresses, lookup->count,
                     gai_strerror(lookup->code ? lookup->code : EAI_NONAME));
    free(lookup);
}

static void on_resolved(void *arg) {
    struct lookup *lookup = arg, *other, *next;
    DL_DELETE(lookup->all->running, lookup);
    DL_FOREACH_SAFE (lookup->all->waiting, other, next)
        start_if_there_is_room(other);
    finish(lookup);
}

static const char *domain_of(const char *name) {
    const char *last = strrchr(name, '.'), *before = last ? memrchr(name, '.', (size_t)(last - name)) : NULL;
    return before ? before + 1 : name;
}

struct lookup *lookup_start(struct lookups *all, uint64_t asker, const struct host *host, looked_up_fn *done,
                            void *arg) {
    struct lookup *lookup = memory_zeroed(sizeof *lookup);
    *lookup = (struct lookup){
        .all = all, .asker = asker, .done = done, .arg = arg, .started = host->is_address, .host = *host};
    if (host->is_address) { /* It is only parsed. */
        resolve(lookup);
        threads_defer(all->threads, finish, lookup);
        return lookup;
    }
    lookup->domain = domain_of(lookup->host.name);
    DL_APPEND(all->waiting, lookup);
    start_if_there_is_room(lookup);
    return lookup;
}

void lookup_cancel(struct lookup *lookup) {
    if (!lookup)
        return;
    lookup->done = NULL;
    if (lookup->started)
        return;
    DL_DELETE(lookup->all->waiting, lookup);
    free(lookup);
}

struct lookups *lookups_open(uv_loop_t *loop) {
    struct lookups *all = memory_zeroed(sizeof *all);
    all->threads = threads_open(loop, RUNNING_MAX);
    return all;
}

void lookups_close(struct lookups *all) {
    assert(!all->waiting);
    threads_close(all->threads, free, all);
}
