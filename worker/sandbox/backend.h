/* The interface that each backend implements in its own folder, and the helpers that all of them use. A backend only
 * creates, connects to, extends, destroys and lists sandboxes. Everything else is written once, in sandboxes.c and
 * link.c. Loop thread only. */
#pragma once

#include "common/base/settings.h"
#include "common/net/http/http.h"
#include "worker/sandbox/findings.h"
#include "worker/sandbox/ref.h"

struct backend_wait;

/* Lent to every site. A backend that waits only through `http` and backend_after() need not track its calls: closing
 * sets `closing` and fails both kinds until none is left. So start no retry once it is set. */
struct backend_context {
    uv_loop_t *loop;
    const struct settings *settings;
    struct http *http;
    bool closing;
    struct backend_wait *waits;
    struct evicted *evicted;           /* See evicted.h. */
    struct link_service *link_service; /* See link.h. May be NULL. */
};

/* One engine, run directory or account. The first member of the backend's own struct. */
struct site {
    const struct backend *backend;
    struct backend_context *context;
    char name[40];     /* sandbox_ref.site; empty until open or prepare has found it. */
    char address[256]; /* sandbox_ref.address */

    /* The backend keeps these up to date for site_monitor.h. */
    bool local;          /* Its sandboxes use this machine's memory. */
    char cgroup[512];    /* The folder of the memory cgroup that holds them all, or empty. */
    int64_t total_mb;    /* The memory of their machine, or 0 if that is not known. */
    unsigned answers;    /* Rises with each sign of life, if the backend may_hang. */
    bool images_changed; /* The backend sets it to have its images listed soon. */
};

/* Bytes to and from a guest, in order. The first member of the backend's own struct. */
struct stream {
    /* Copies. May be called at once: bytes wait until the stream is open. Dropped after `ended`. */
    void (*write)(struct stream *stream, const void *bytes, size_t len);
    size_t (*unsent_bytes)(const struct stream *stream);
    void (*close)(struct stream *stream); /* Takes stream. Either hook may call it. */
    /* A job is about to be written, so the guest has survived all earlier kills for memory. May be NULL. */
    void (*begin_job)(struct stream *stream);
    /* The peer has failed the proof. Ends the stream with that error, unless the site says that the sandbox is gone.
     * NULL where no other sandbox can take over a sandbox's address. */
    void (*doubt)(struct stream *stream, const struct error *err);
};

/* Neither runs inside a call to connect or to the stream, nor after close. */
struct stream_hooks {
    void (*data)(void *arg, const char *bytes, size_t len);
    /* Once; close still follows. ERROR_GONE only if the site has said that the sandbox has exited or does not exist,
     * for that loses a session: so when a stream just stops, ask. Any other kind means that nothing is known.
     * If the site says that the guest was killed at the sandbox's memory limit, use out_of_memory.h. */
    void (*ended)(void *arg, const struct error *err);
};

/* The keys of `images`, which is lent, are their names. */
typedef void images_listed_fn(void *arg, const json_t *images, const struct error *err);

/* The calls mean what those of sandboxes.h do. Each ends in bounded time, unless it waits for a pull that makes
 * progress. It has exactly one callback, which may run before the call returns. A spec is lent until its callback; a
 * ref, and a spec's snapshot, only for the call. */
struct backend {
    const char *name; /* That of its row. */
    /* Touches no service. address is NULL for the site that the settings name; it is another worker's site->address
     * only if this backend ever sets one. Fills in all of struct site that it can. */
    struct site *(*open)(struct backend_context *context, const char *address, struct error *err);
    /* Sets site->name. Repeated after a failure. For a site opened by address, it only learns the name. */
    void (*prepare)(struct site *site, done_fn *done, void *arg);
    void (*create)(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg);
    /* Never NULL. Borrows hooks. The link bounds the wait for the first byte. */
    struct stream *(*connect)(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                              void *arg);
    /* Makes the sandbox last at least that long from now. NULL where only the guest's own timer ends it. */
    void (*extend)(struct site *site, const struct sandbox_ref *ref, int64_t lifetime_ms, done_fn *done, void *arg);
    /* NULL where destroy ends the guest at once. It has no callback, since nothing depends on it. */
    void (*dismiss)(struct site *site, const struct sandbox_ref *ref, const char *secret);
    void (*destroy)(struct site *site, const struct sandbox_ref *ref, done_fn *done, void *arg);
    /* Takes a snapshot, unless the guest's job count is another or a job is running. The sandbox and its streams stand
     * still meanwhile, and then go on. NULL unless the backend's row has `snapshots`. Such a backend's create fails
     * with ERROR_TRANSIENT only if spec->snapshot may be of use later. This one never calls back before it returns. */
    void (*snapshot)(struct site *site, const struct sandbox_ref *ref, int64_t count, snapshot_fn *done, void *arg);
    void (*list)(struct site *site, const char *fleet, const char *namespace, site_listed_fn *listed, void *arg);
    void (*close)(struct site *site); /* Takes site, which has no call or stream left. */

    /* Fails if no sandbox could be made there now, whatever its options. It follows each failed create, and is repeated
     * while it fails. Neither this nor list_images calls back before it returns. */
    void (*probe)(struct site *site, done_fn *done, void *arg);
    int64_t probe_interval_ms;
    bool may_hang; /* Its sites are also probed while they are healthy, and must not stay silent. */
    /* Lists the images that the site has without a pull: those in `sought`, which is lent until the callback, as they
     * are spelled there, and any others that a pattern of --allowed-images could match. It first evicts what is over
     * the site's budget. NULL where the site has every image. */
    void (*list_images)(struct site *site, const struct text_list *sought, images_listed_fn *listed, void *arg);
    bool (*is_pulling)(const struct site *site, const char *image); /* NULL where none ever has to be pulled. */

    /* For `sandfleet doctor`: checks what a sandbox of the image needs, and returns whether making one is worth trying.
     * Unlike the calls above, it blocks, and may run the loop. It changes nothing. NULL if there is nothing to check.
     */
    bool (*check)(struct site *site, const char *image, const struct findings *findings);
    const char *remedy; /* What the doctor advises when a sandbox cannot be made. */
};

/* Each row of common/base/backend_table.h has a NAME_backend, which its folder defines. */
#define BACKEND_DECLARE(name, ...) extern const struct backend name##_backend;
BACKEND_TABLE(BACKEND_DECLARE)

/* Runs done after the delay, or with an error at closing. Never before returning. */
struct backend_wait *backend_after(struct backend_context *context, int64_t delay_ms, done_fn *done, void *arg);
void backend_wait_cancel(struct backend_wait *wait);        /* Takes wait, or NULL. Only before its done has begun. */
size_t backend_fail_waits(struct backend_context *context); /* Returns how many. */

/* Keeps the callback of a call to a backend while the backend waits for its site. */
struct backend_call {
    struct site *site;
    done_fn *done; /* May be NULL. */
    void *arg;
};

struct backend_call *backend_call_open(struct site *site, done_fn *done, void *arg);
void backend_call_end(struct backend_call *call, const struct error *err); /* Takes call, and runs its done. */

const char *backend_guest(size_t *len); /* The guest's executable. */
/* How long a sandbox with these options outlives its last contact with a worker. */
int64_t backend_lifetime_ms(const struct settings *settings, const json_t *options);
/* Sets site->name to the backend's name and a hash of the text, which may therefore be a secret. */
void backend_name_site(struct site *site, const char *identity);
struct sandbox_ref backend_ref(const struct site *site, const char *id); /* With an empty handle. */
/* For a backend whose images come from a registry. ERROR_INVALID names the backends that take a path. */
int backend_refuse_image_path(const char *image, struct error *err);
bool backend_image_is_pattern(const char *allowed); /* Of an entry of --allowed-images. */
bool backend_id_is_valid(const char *id);           /* Whether it can be a sandbox_ref.id. */
