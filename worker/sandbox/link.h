/* A link is the worker's connection to the guest in one sandbox. It turns a backend's byte stream into frames, and
 * opens with a hello that the guest answers with a welcome. While it is open it pings the guest, and extends the
 * sandbox's life on a backend that needs that. It breaks if the guest stops answering. Loop thread only. */
#pragma once

#include "worker/sandbox/sandboxes.h"

struct link;

struct link_hello {
    int64_t epoch;         /* 0 until a session claims the sandbox. The guest refuses one below the highest seen. */
    const json_t *options; /* The session's. */
    bool preload;          /* No job waits for it, so there is time to import --preload. */
    bool restoring;        /* A checkpoint will be restored before any job. */
    /* It leaves the guest's owner alone, and serves link_recall(), concurrent jobs and channels. A guest of release
     * 0.1.0 says ERROR_STALE. */
    bool observer;
    const char *secret; /* The namespace's, from which the sandbox's key is derived. It never enters a sandbox. */
};

/* Neither runs before link_open() returns, nor after link_close(), which either may call. */
struct link_hooks {
    void (*ready)(void *arg); /* The guest has answered the hello. */
    /* At most once, before or after ready; the owner still calls link_close(). ERROR_GONE: the sandbox has exited or
     * does not exist. ERROR_STALE: a higher epoch has it. ERROR_INVALID: the guest broke the protocol. Otherwise
     * nothing is known, and a new link will tell. */
    void (*broken)(void *arg, const struct error *err);
};

/* Takes the channels that guests open. Its calls must not close the link. */
struct link_service {
    /* For each new link. Returns what the other two get, or NULL if the link needs none. It may add to the hello. */
    void *(*open)(struct link_service *service, struct link *link, const char *sandbox_id, json_t *hello);
    void (*accept)(void *served, int64_t route, const json_t *frame); /* The route is below 0, and not in use. */
    void (*close)(void *served);                                      /* From inside link_close(). */
};
void links_serve(struct sandboxes *all, struct link_service *service); /* Borrows it while there are links. */

/* Copies ref and hello; borrows hooks. */
struct link *link_open(struct sandboxes *all, const struct sandbox_ref *ref, const struct link_hello *hello,
                       const struct link_hooks *hooks, void *arg);
/* Sends the frames that follow the greeting and have no `route` to one listener, or with NULL drops them. The frame
 * is lent, and nothing in it is to be trusted. The listener may call anything here. */
typedef void frame_fn(void *arg, json_t *frame);
void link_listen(struct link *link, frame_fn *listener, void *arg);
/* Lets several users share a link. Returns a number above 0 that the link never gives again. The caller puts it in its
 * frames as `route`, the guest's answers repeat it, and those go to this listener, on the terms of link_listen(). */
int64_t link_add_route(struct link *link, frame_fn *listener, void *arg);
void link_accept_route(struct link *link, int64_t route, frame_fn *listener, void *arg); /* One of the guest's. */
void link_remove_route(struct link *link, int64_t route); /* Before link_close(). Later frames for it are dropped. */
/* Queues a frame on a link that has been ready. Fails only if it is too large; a broken link drops it. */
int link_send(struct link *link, const json_t *frame, struct error *err);
void link_send_encoded(struct link *link, const char *frame, size_t len); /* Likewise, for a channel's data. */
/* Reads a ready link's journal: the jobs after the count `after`. The guest then refuses jobs from before `era`. False
 * if the guest keeps no journal. Otherwise `done` runs once, in bounded time, with the guest's frame, or with NULL from
 * inside link_close(). One call at a time. */
bool link_recall(struct link *link, int64_t era, int64_t after, frame_fn *done, void *arg);
bool link_can_snapshot(const struct link *link);
/* Takes a snapshot of the sandbox, which must have had `count` jobs and be running none. The link stays open. done runs
 * once, in bounded time, even if the link is closed by then, and never before this returns. */
void link_snapshot(struct link *link, int64_t count, snapshot_fn *done, void *arg);
void link_close(struct link *link); /* Takes link. The guest lives on, unless it is the embedded stack's. */
