/* The calls of `struct backend` for those whose sandboxes are processes on the worker's own machine. A site is one run
 * directory. Forking, writing cgroups and waiting for a process to end all block, so each call does its work on a
 * thread. A backend supplies only the steps that start a sandbox. Loop thread only. */
#pragma once

#include <sys/types.h>

#include "worker/sandbox/backend.h"
#include "worker/sandbox/local/machine.h"
#include "worker/sandbox/local/plan.h"

struct local_site;

struct local_steps {
    /* These two run on a thread. The first fills in the machine and starts a trial sandbox of the plan's image.
     * ERROR_INVALID says what to mend. */
    int (*examine)(struct local_machine *machine, const struct local_plan *plan, struct error *err);
    /* Puts the pid of each child that is still to be reaped in `children`, also on failure. A failure may leave the
     * plan's folder and its changes. */
    int (*start)(const struct local_site *local, const struct local_plan *plan, pid_t children[2], struct error *err);
    /* On a thread, for local_site_snapshot(). The plan has only the folders. NULL on failure. */
    struct snapshot *(*take_snapshot)(const struct local_machine *machine, const struct local_plan *plan, int64_t count,
                                      struct error *err);
    void (*close_templates)(void *templates); /* Once no thread is left. May be NULL. */
    const char *folder;          /* Of the run directory, that holds the backend's sandboxes; or NULL for the top. */
    const char *without_cgroups; /* What then limits memory and processes, for the `limits` log line. */
};

struct local_site {
    struct site site;
    const struct local_steps *steps;
    void *templates;         /* The backend's, or NULL. */
    char *top_dir, *run_dir; /* --run-dir, and the folder of it that holds the sandboxes. */
    char *changes_dir;
    struct local_machine machine;
    struct threads *threads, *snapshot_threads; /* Apart, because a snapshot can take minutes. */
    struct buffer children;                     /* Of pid_t: those not yet reaped. */
    uv_timer_t reaper;
};

struct local_site *local_site_open(const struct backend *backend, const struct local_steps *steps,
                                   struct backend_context *context, const char *address, struct error *err);
/* As run_dir_prepare(). It blocks, and any thread may call it. */
char *local_site_make_folders(const struct local_site *local, struct error *err);
char *local_site_folder(const struct site *site, const char *id); /* A sandbox's, to be freed. */

void local_site_prepare(struct site *site, done_fn *done, void *arg);
void local_site_probe(struct site *site, done_fn *done, void *arg);
void local_site_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg);
void local_site_destroy(struct site *site, const struct sandbox_ref *ref, done_fn *done, void *arg);
void local_site_snapshot(struct site *site, const struct sandbox_ref *ref, int64_t count, snapshot_fn *done, void *arg);
void local_site_list(struct site *site, const char *fleet, const char *namespace, site_listed_fn *listed, void *arg);
void local_site_list_images(struct site *site, const struct text_list *sought, images_listed_fn *listed, void *arg);
void local_site_close(struct site *site);

/* Those calls, for the initialiser of a `struct backend`. */
#define LOCAL_SITE_CALLS                                                                                               \
    .prepare = local_site_prepare, .create = local_site_create, .destroy = local_site_destroy,                         \
    .list = local_site_list, .close = local_site_close, .probe = local_site_probe, .probe_interval_ms = 2000,          \
    .list_images = local_site_list_images
