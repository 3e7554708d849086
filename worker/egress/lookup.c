#include "worker/egress/lookup.h"

#include <assert.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <utlist.h>

#include "common/base/memory.h"

#define RUNNING_MAX 4 /* For each queue. */

struct lookup {
    struct lookup_queue *queue; /* NULL once that has been cleared. */
    looked_up_fn *done;
    void *arg;
    bool running;
    struct lookup *prev, *next;

    /* The thread has these. */
    atomic_bool cancelled; /* A thread cannot be stopped, so one that is running keeps its place. */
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
    lookup->code = lookup->cancelled ? EAI_AGAIN : getaddrinfo(name, port, &hints, &found);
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

static void start_due(const struct lookup_queue *queue) {
    struct lookup *lookup = queue->lookups;
    for (int place = 0; lookup && place < RUNNING_MAX; place++, lookup = lookup->next) {
        if (!lookup->running)
            threads_run(queue->threads, resolve, on_resolved, lookup);
        lookup->running = true;
    }
}

static void on_resolved(void *arg) {
    struct lookup *lookup = arg;
    if (lookup->queue) {
        DL_DELETE(lookup->queue->lookups, lookup);
        start_due(lookup->queue);
    }
    if (!lookup->cancelled)
        lookup->done(lookup->arg, lookup->addresses, lookup->count,
                     gai_strerror(lookup->code ? lookup->code : EAI_NONAME));
    free(lookup);
}

struct lookup *lookup_start(struct lookup_queue *queue, const struct host *host, looked_up_fn *done, void *arg) {
    struct lookup *lookup = memory_zeroed(sizeof *lookup);
    *lookup = (struct lookup){.queue = queue, .done = done, .arg = arg, .host = *host};
    DL_APPEND(queue->lookups, lookup);
    start_due(queue);
    return lookup;
}

void lookup_cancel(struct lookup *lookup) {
    if (!lookup)
        return;
    lookup->cancelled = true;
    if (lookup->running)
        return;
    DL_DELETE(lookup->queue->lookups, lookup);
    free(lookup);
}

void lookup_queue_clear(struct lookup_queue *queue) {
    struct lookup *lookup;
    DL_FOREACH (queue->lookups, lookup) {
        assert(lookup->cancelled);
        lookup->queue = NULL;
    }
    queue->lookups = NULL;
}
