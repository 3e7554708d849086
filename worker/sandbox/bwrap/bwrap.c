/* The Bubblewrap backend, whose sandboxes are namespaces on the worker's own machine. A site is one run directory.
 * Forking, writing cgroups and waiting for a process to end all block, so this file runs each operation on a thread.
 * start.c does the work of starting a sandbox. */
#include <assert.h>
#include <glob.h>
#include <string.h>
#include <sys/wait.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/wire/policy.h"
#include "worker/offload/threads.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/bwrap/changes.h"
#include "worker/sandbox/bwrap/checks.h"
#include "worker/sandbox/bwrap/templates.h"
#include "worker/sandbox/local/free_memory.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/local/stream.h"
#include "worker/sandbox/proof.h"
#include "worker/sandbox/run_dir.h"

#define THREAD_LIMIT 8
#define OPERATION_TIMEOUT_MS 60000
#define REAP_INTERVAL_MS 1000

struct bwrap_site {
    struct site site;
    char *run_dir, *changes_dir;
    struct bwrap_machine machine;
    struct templates *templates;
    struct threads *threads;
    struct buffer children; /* Of pid_t: those not yet reaped. */
    uv_timer_t reaper;
};

/* One call of struct backend, whose blocking part runs on a thread. */
struct operation {
    struct bwrap_site *bwrap;
    struct backend_wait *deadline; /* NULL once the caller has been answered, which may be before the thread ends. */
    void (*succeeded)(struct operation *operation);
    done_fn *done;
    created_fn *created;
    site_listed_fn *listed;
    images_listed_fn *images_listed;
    void *arg;

    /* Only the thread may touch these, until it ends. */
    struct bwrap_plan plan;
    struct error err;
    struct bwrap_machine machine;
    char *identity;
    struct text_list ids, images, patterns;
    pid_t children[2];
};

static void reap(uv_timer_t *timer) {
    struct bwrap_site *bwrap = timer->data;
    pid_t *pids = (pid_t *)bwrap->children.data;
    size_t left = 0;
    for (size_t i = 0; i < bwrap->children.len / sizeof *pids; i++)
        if (waitpid(pids[i], NULL, WNOHANG) == 0)
            pids[left++] = pids[i];
    bwrap->children.len = left * sizeof *pids;
    if (!left)
        uv_timer_stop(timer);
}

static void fail(struct operation *operation, const struct error *err) {
    if (operation->created)
        operation->created(operation->arg, NULL, err);
    else if (operation->listed)
        operation->listed(operation->arg, NULL, 0, err);
    else if (operation->images_listed)
        operation->images_listed(operation->arg, NULL, err);
    else
        operation->done(operation->arg, err);
}

static void on_deadline(void *arg, const struct error *closing) {
    struct operation *operation = arg;
    struct error err;
    error_set(&err, ERROR_TRANSIENT, "this machine did not get to it in %d s", OPERATION_TIMEOUT_MS / 1000);
    operation->deadline = NULL;
    fail(operation, closing ? closing : &err);
}

static void on_thread_ended(void *arg) {
    struct operation *operation = arg;
    struct bwrap_site *bwrap = operation->bwrap;
    for (size_t i = 0; i < COUNT_OF(operation->children); i++) {
        if (operation->children[i] <= 0)
            continue;
        buffer_append(&bwrap->children, &operation->children[i], sizeof(pid_t));
        if (!uv_is_active((uv_handle_t *)&bwrap->reaper))
            uv_timer_start(&bwrap->reaper, reap, REAP_INTERVAL_MS, REAP_INTERVAL_MS);
    }
    if (operation->deadline) {
        backend_wait_cancel(operation->deadline);
        if (operation->err.kind)
            fail(operation, &operation->err);
        else
            operation->succeeded(operation);
    }
    struct bwrap_plan *plan = &operation->plan;
    char *texts[] = {plan->id,    plan->folder, plan->fleet,        plan->namespace,
                     plan->image, plan->proof,  operation->identity};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        free(texts[i]);
    bwrap_machine_free(&operation->machine);
    text_list_free(&operation->ids);
    text_list_free(&operation->images);
    text_list_free(&operation->patterns);
    free(operation);
}

static void run_on_thread(struct site *site, task_fn *work, const struct operation *filled) {
    struct operation *operation = memory_zeroed(sizeof *operation);
    *operation = *filled;
    operation->bwrap = (struct bwrap_site *)site;
    operation->plan.changes_dir = operation->bwrap->changes_dir;
    operation->deadline = backend_after(site->context, OPERATION_TIMEOUT_MS, on_deadline, operation);
    threads_run(operation->bwrap->threads, work, on_thread_ended, operation);
}

static char *folder_of(const struct site *site, const char *id) {
    return text_format("%s/%s", ((const struct bwrap_site *)site)->run_dir, id);
}

static void prepare_work(void *arg) {
    struct operation *operation = arg;
    if ((operation->identity = run_dir_prepare(operation->bwrap->run_dir, &operation->err))) {
        bwrap_machine_find(&operation->machine, operation->plan.image, &operation->err);
    } else {
        error_wrap(&operation->err, "--run-dir");
        operation->err.kind = ERROR_INVALID;
    }
}

/* Sandboxes with no cgroups of their own stay in the worker's. */
static void note_enclosing_cgroup(struct site *site, const char *parent) {
    scoped_text char *membership = small_file_read(PROC_FOLDER "/self", "cgroup");
    scoped_text char *own = cgroup_memory_folder(CGROUP_MOUNT, membership ? membership : "");
    if (parent || own)
        (void)snprintf(site->cgroup, sizeof site->cgroup, "%s", parent ? parent : own);
}

static void prepare_succeeded(struct operation *operation) {
    struct bwrap_site *bwrap = operation->bwrap;
    assert(!bwrap->machine.program); /* Threads read it without a lock, so it is set only once. */
    bwrap->machine = operation->machine;
    operation->machine = (struct bwrap_machine){0};
    backend_name_site(&bwrap->site, operation->identity);
    const struct cgroup_parent *parent = &bwrap->machine.cgroups;
    note_enclosing_cgroup(&bwrap->site, parent->folders[CONTROLLER_MEMORY]);
    bool rlimits = !parent->folders[CONTROLLER_MEMORY] || !parent->folders[CONTROLLER_PIDS];
    bool weak = rlimits || !parent->folders[CONTROLLER_CPU];
    log_write(weak && !bwrap->site.context->settings->embedded ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, "limits",
              "{sssissss}", "backend", "bwrap", "cgroup_version", parent->version, "memory_and_processes",
              rlimits ? "rlimits" : "cgroup", "cpus", parent->folders[CONTROLLER_CPU] ? "cgroup" : "none");
    operation->done(operation->arg, NULL);
}

/* Makes the run directory if it is missing, and starts a trial sandbox of the default image. */
static void try_machine(struct site *site, void (*succeeded)(struct operation *), done_fn *done, void *arg) {
    scoped_json json_t *stated = value_pack("{ss}", "backend", "bwrap");
    scoped_json json_t *options = policy_options(site->context->settings, stated);
    run_on_thread(site, prepare_work,
                  &(struct operation){.succeeded = succeeded,
                                      .done = done,
                                      .arg = arg,
                                      .plan = {.image = text_copy(value_get_text(options, "image"))}});
}

static void bwrap_prepare(struct site *site, done_fn *done, void *arg) {
    try_machine(site, prepare_succeeded, done, arg);
}

/* A run directory that had to be made again is a new site. */
static void probe_succeeded(struct operation *operation) {
    backend_name_site(&operation->bwrap->site, operation->identity);
    operation->done(operation->arg, NULL);
}

static void bwrap_probe(struct site *site, done_fn *done, void *arg) {
    try_machine(site, probe_succeeded, done, arg);
}

static void report_success(struct operation *operation) {
    operation->done(operation->arg, NULL);
}

static void list_images_work(void *arg) {
    struct operation *operation = arg;
    struct text_list sought = operation->images;
    operation->images = (struct text_list){0};
    for (size_t i = 0; i < sought.count; i++)
        if (strcmp(sought.items[i], HOST_IMAGE) == 0 || access(sought.items[i], F_OK) == 0)
            text_list_add(&operation->images, sought.items[i], strlen(sought.items[i]));
    text_list_free(&sought);
    for (size_t i = 0; i < operation->patterns.count; i++) {
        glob_t found = {0};
        if (glob(operation->patterns.items[i], GLOB_ONLYDIR, NULL, &found) == 0)
            for (size_t k = 0; k < found.gl_pathc; k++)
                text_list_add(&operation->images, found.gl_pathv[k], strlen(found.gl_pathv[k]));
        globfree(&found);
    }
}

static void list_images_succeeded(struct operation *operation) {
    scoped_json json_t *images = must(json_object());
    for (size_t i = 0; i < operation->images.count; i++)
        json_object_set_new(images, operation->images.items[i], json_true());
    operation->images_listed(operation->arg, images, NULL);
}

static void bwrap_list_images(struct site *site, const struct text_list *sought, images_listed_fn *listed, void *arg) {
    struct operation operation = {.succeeded = list_images_succeeded, .images_listed = listed, .arg = arg};
    const struct text_list *allowed = &site->context->settings->allowed_images;
    for (size_t i = 0; i < sought->count; i++)
        text_list_add(&operation.images, sought->items[i], strlen(sought->items[i]));
    for (size_t i = 0; i < allowed->count; i++)
        if (policy_image_is_path(allowed->items[i]) && backend_image_is_pattern(allowed->items[i]))
            text_list_add(&operation.patterns, allowed->items[i], strlen(allowed->items[i]));
    run_on_thread(site, list_images_work, &operation);
}

static int destroy(const struct bwrap_plan *plan, struct error *err) {
    return run_folder_destroy(plan->folder, err) < 0 ? -1 : changes_folder_remove(plan->changes_dir, plan->id, err);
}

static void create_work(void *arg) {
    struct operation *operation = arg;
    if (!atomic_load(threads_stopping(operation->bwrap->threads)) &&
        bwrap_start(&operation->bwrap->machine, &operation->plan, operation->children, &operation->err) < 0)
        destroy(&operation->plan, &(struct error){0});
}

static void create_succeeded(struct operation *operation) {
    struct sandbox_ref ref = backend_ref(&operation->bwrap->site, operation->plan.id);
    operation->created(operation->arg, &ref, NULL);
}

static void bwrap_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg) {
    const struct bwrap_site *bwrap = (struct bwrap_site *)site;
    if (value_get(spec->stated, "cpus") && !bwrap->machine.cgroups.folders[CONTROLLER_CPU]) {
        struct error err;
        error_set(&err, ERROR_INVALID, "sandbox.cpus: cannot be enforced, because the worker may not make cgroups");
        created(arg, NULL, &err);
        return;
    }
    struct bwrap_plan plan = {.id = text_copy(spec->id),
                              .folder = folder_of(site, spec->id),
                              .fleet = text_copy(spec->fleet),
                              .namespace = text_copy(spec->namespace),
                              .image = text_copy(value_get_text(spec->options, "image")),
                              .quota = quota_read(spec->options),
                              .proof = proof_variable(spec),
                              .writable = value_get_flag(spec->options, "writable"),
                              .ephemeral = site->context->settings->embedded};
    /* A template's Python has started already, in the usual folder and environment. */
    if (!plan.writable && !plan.proof && !value_get(spec->options, "workdir") && !value_get(spec->options, "env") &&
        !value_get(spec->options, "hosts"))
        plan.templates = bwrap->templates;
    run_on_thread(site, create_work,
                  &(struct operation){.succeeded = create_succeeded, .created = created, .arg = arg, .plan = plan});
}

static struct stream *bwrap_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                                    void *arg) {
    scoped_text char *folder = folder_of(site, ref->id);
    return local_stream_open(site->context, folder, hooks, arg);
}

static void destroy_work(void *arg) {
    struct operation *operation = arg;
    destroy(&operation->plan, &operation->err);
}

static void bwrap_destroy(struct site *site, const struct sandbox_ref *ref, done_fn *done, void *arg) {
    struct bwrap_plan plan = {.id = text_copy(ref->id), .folder = folder_of(site, ref->id)};
    run_on_thread(site, destroy_work,
                  &(struct operation){.succeeded = report_success, .done = done, .arg = arg, .plan = plan});
}

static void list_work(void *arg) {
    struct operation *operation = arg;
    run_dir_list(operation->bwrap->run_dir, operation->plan.fleet, operation->plan.namespace, &operation->ids);
    changes_dir_sweep(operation->plan.changes_dir);
}

static void list_succeeded(struct operation *operation) {
    struct sandbox_ref *refs = memory_zeroed((operation->ids.count + 1) * sizeof *refs);
    for (size_t i = 0; i < operation->ids.count; i++)
        refs[i] = backend_ref(&operation->bwrap->site, operation->ids.items[i]);
    operation->listed(operation->arg, refs, operation->ids.count, NULL);
    free(refs);
}

static void bwrap_list(struct site *site, const char *fleet, const char *namespace, site_listed_fn *listed, void *arg) {
    struct bwrap_plan plan = {.fleet = text_copy(fleet), .namespace = text_copy(namespace)};
    run_on_thread(site, list_work,
                  &(struct operation){.succeeded = list_succeeded, .listed = listed, .arg = arg, .plan = plan});
}

static struct site *bwrap_open(struct backend_context *context, const char *address, struct error *err) {
    if (address) {
        error_set(err, ERROR_INVALID, "a run directory cannot be reached from elsewhere");
        return NULL;
    }
    struct bwrap_site *bwrap = memory_zeroed(sizeof *bwrap);
    *bwrap = (struct bwrap_site){.site = {.backend = &bwrap_backend, .context = context, .local = true},
                                 .run_dir = text_copy(context->settings->run_dir),
                                 .changes_dir = text_copy(context->settings->changes_dir),
                                 .threads = threads_open(context->loop, THREAD_LIMIT)};
    bwrap->site.total_mb = MAX(free_memory_total_mb(PROC_FOLDER), 0);
    if (context->settings->templates)
        bwrap->templates = templates_open(&context->settings->preload);
    uv_timer_init(context->loop, &bwrap->reaper);
    bwrap->reaper.data = bwrap;
    return &bwrap->site;
}

static void free_site(uv_handle_t *reaper) {
    struct bwrap_site *bwrap = reaper->data;
    bwrap_machine_free(&bwrap->machine);
    templates_close(bwrap->templates);
    buffer_free(&bwrap->children);
    free(bwrap->run_dir);
    free(bwrap->changes_dir);
    free(bwrap);
}

static void on_threads_closed(void *arg) {
    struct bwrap_site *bwrap = arg;
    reap(&bwrap->reaper);
    uv_close((uv_handle_t *)&bwrap->reaper, free_site);
}

static void bwrap_close(struct site *site) {
    threads_close(((struct bwrap_site *)site)->threads, on_threads_closed, site);
}

const struct backend bwrap_backend = {
    .name = "bwrap",
    .open = bwrap_open,
    .prepare = bwrap_prepare,
    .create = bwrap_create,
    .connect = bwrap_connect,
    .destroy = bwrap_destroy,
    .list = bwrap_list,
    .close = bwrap_close,
    .probe = bwrap_probe,
    .probe_interval_ms = 2000,
    .list_images = bwrap_list_images,
    .check = bwrap_check,
    .remedy = "set --run-dir to a short path that only this user may write to, and check the limits",
};
