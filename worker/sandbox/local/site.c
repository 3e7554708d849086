#include "worker/sandbox/local/site.h"

#include <assert.h>
#include <glob.h>
#include <string.h>
#include <sys/wait.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/wire/policy.h"
#include "worker/offload/threads.h"
#include "worker/sandbox/local/changes.h"
#include "worker/sandbox/local/free_memory.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/proof.h"
#include "worker/sandbox/run_dir.h"

#define THREAD_LIMIT 8
#define SNAPSHOT_THREAD_LIMIT 4
#define OPERATION_TIMEOUT_MS 60000
#define SNAPSHOT_TIMEOUT_MS 240000
#define REAP_INTERVAL_MS 1000

/* One call of struct backend, whose blocking part runs on a thread. */
struct operation {
    struct local_site *local;
    struct backend_wait *deadline; /* NULL once the caller has been answered, which may be before the thread ends. */
    void (*succeeded)(struct operation *operation);
    done_fn *done;
    created_fn *created;
    site_listed_fn *listed;
    images_listed_fn *images_listed;
    snapshot_fn *snapshot_taken;
    void *arg;
    int64_t timeout_ms; /* Or 0 for the usual. */

    /* Only the thread may touch these, until it ends. */
    struct local_plan plan;
    struct error err;
    struct local_machine machine;
    char *identity;
    struct text_list ids, images, patterns;
    pid_t children[2];
    int64_t count;
    struct snapshot *snapshot;
};

static void reap(uv_timer_t *timer) {
    struct local_site *local = timer->data;
    pid_t *pids = (pid_t *)local->children.data;
    size_t left = 0;
    /* First ask whether any child has ended, to avoid a waitpid() for each of thousands of sandboxes. */
    siginfo_t ended = {0};
    if (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && !ended.si_pid)
        return;
    for (size_t i = 0; i < local->children.len / sizeof *pids; i++)
        if (waitpid(pids[i], NULL, WNOHANG) == 0)
            pids[left++] = pids[i];
    local->children.len = left * sizeof *pids;
    if (!left)
        uv_timer_stop(timer);
}

static void fail(struct operation *operation, const struct error *err) {
    if (operation->created)
        operation->created(operation->arg, NULL, err);
    else if (operation->listed)
        operation->listed(operation->arg, NULL, 0, err);
    else if (operation->snapshot_taken)
        operation->snapshot_taken(operation->arg, NULL, err);
    else if (operation->images_listed)
        operation->images_listed(operation->arg, NULL, err);
    else
        operation->done(operation->arg, err);
}

static void on_deadline(void *arg, const struct error *closing) {
    struct operation *operation = arg;
    struct error err;
    error_set(&err, ERROR_TRANSIENT, "this machine did not get to it in %lld s",
              (long long)operation->timeout_ms / 1000);
    operation->deadline = NULL;
    fail(operation, closing ? closing : &err);
}

static void on_thread_ended(void *arg) {
    struct operation *operation = arg;
    struct local_site *local = operation->local;
    for (size_t i = 0; i < COUNT_OF(operation->children); i++) {
        if (operation->children[i] <= 0)
            continue;
        buffer_append(&local->children, &operation->children[i], sizeof(pid_t));
        if (!uv_is_active((uv_handle_t *)&local->reaper))
            uv_timer_start(&local->reaper, reap, REAP_INTERVAL_MS, REAP_INTERVAL_MS);
    }
    if (operation->deadline) {
        backend_wait_cancel(operation->deadline);
        if (operation->err.kind)
            fail(operation, &operation->err);
        else
            operation->succeeded(operation);
    }
    struct local_plan *plan = &operation->plan;
    char *texts[] = {plan->id,    plan->folder, plan->fleet,        plan->namespace,
                     plan->image, plan->proof,  operation->identity};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        free(texts[i]);
    json_decref(plan->options);
    snapshot_release_on(local->threads, plan->snapshot);
    snapshot_release_on(local->snapshot_threads, operation->snapshot);
    local_machine_free(&operation->machine);
    text_list_free(&operation->ids);
    text_list_free(&operation->images);
    text_list_free(&operation->patterns);
    free(operation);
}

static void run_on_thread(struct site *site, task_fn *work, const struct operation *filled) {
    struct operation *operation = memory_zeroed(sizeof *operation);
    *operation = *filled;
    operation->local = (struct local_site *)site;
    operation->plan.run_dir = operation->local->run_dir;
    operation->plan.changes_dir = operation->local->changes_dir;
    operation->timeout_ms = filled->timeout_ms ? filled->timeout_ms : OPERATION_TIMEOUT_MS;
    operation->deadline = backend_after(site->context, operation->timeout_ms, on_deadline, operation);
    threads_run(filled->snapshot_taken ? operation->local->snapshot_threads : operation->local->threads, work,
                on_thread_ended, operation);
}

char *local_site_folder(const struct site *site, const char *id) {
    return text_format("%s/%s", ((const struct local_site *)site)->run_dir, id);
}

char *local_site_make_folders(const struct local_site *local, struct error *err) {
    scoped_text char *top = run_dir_prepare(local->top_dir, err);
    return top ? run_dir_prepare(local->run_dir, err) : NULL;
}

static void prepare_work(void *arg) {
    struct operation *operation = arg;
    const struct local_site *local = operation->local;
    if ((operation->identity = local_site_make_folders(local, &operation->err))) {
        local->steps->examine(&operation->machine, &operation->plan, &operation->err);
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
    struct local_site *local = operation->local;
    assert(!local->machine.program); /* Threads read it without a lock, so it is set only once. */
    local->machine = operation->machine;
    operation->machine = (struct local_machine){0};
    backend_name_site(&local->site, operation->identity);
    const struct cgroup_parent *parent = &local->machine.cgroups;
    note_enclosing_cgroup(&local->site, parent->folders[CONTROLLER_MEMORY]);
    bool limited = local_machine_limits_memory(&local->machine);
    bool weak = !limited || !parent->folders[CONTROLLER_CPU];
    log_write(weak && !local->site.context->settings->embedded ? LOG_LEVEL_WARN : LOG_LEVEL_INFO, "limits",
              "{sssissss}", "backend", local->site.backend->name, "cgroup_version", parent->version,
              "memory_and_processes", limited ? "cgroup" : local->steps->without_cgroups, "cpus",
              parent->folders[CONTROLLER_CPU] ? "cgroup" : "none");
    const struct machine_limit *tightest = &local->machine.tightest;
    if (tightest->name && tightest->sandboxes < local->site.context->settings->max_sandboxes)
        log_warn("machine_limit", "{sssI}", "limit", tightest->name, "sandboxes", (json_int_t)tightest->sandboxes);
    operation->done(operation->arg, NULL);
}

/* Makes the run directory if it is missing, and starts a trial sandbox of the default image. */
static void try_machine(struct site *site, void (*succeeded)(struct operation *), done_fn *done, void *arg) {
    scoped_json json_t *stated = value_pack("{ss}", "backend", site->backend->name);
    scoped_json json_t *options = policy_options(site->context->settings, stated);
    run_on_thread(site, prepare_work,
                  &(struct operation){.succeeded = succeeded,
                                      .done = done,
                                      .arg = arg,
                                      .plan = {.image = text_copy(value_get_text(options, "image"))}});
}

void local_site_prepare(struct site *site, done_fn *done, void *arg) {
    try_machine(site, prepare_succeeded, done, arg);
}

/* A run directory that had to be made again is a new site. */
static void probe_succeeded(struct operation *operation) {
    backend_name_site(&operation->local->site, operation->identity);
    operation->done(operation->arg, NULL);
}

void local_site_probe(struct site *site, done_fn *done, void *arg) {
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

void local_site_list_images(struct site *site, const struct text_list *sought, images_listed_fn *listed, void *arg) {
    struct operation operation = {.succeeded = list_images_succeeded, .images_listed = listed, .arg = arg};
    const struct text_list *allowed = &site->context->settings->allowed_images;
    for (size_t i = 0; i < sought->count; i++)
        text_list_add(&operation.images, sought->items[i], strlen(sought->items[i]));
    for (size_t i = 0; i < allowed->count; i++)
        if (policy_image_is_path(allowed->items[i]) && backend_image_is_pattern(allowed->items[i]))
            text_list_add(&operation.patterns, allowed->items[i], strlen(allowed->items[i]));
    run_on_thread(site, list_images_work, &operation);
}

static int destroy(const struct local_plan *plan, struct error *err) {
    return run_folder_destroy(plan->folder, err) < 0 ? -1 : changes_folder_remove(plan->changes_dir, plan->id, err);
}

static void create_work(void *arg) {
    struct operation *operation = arg;
    if (!atomic_load(threads_stopping(operation->local->threads)) &&
        operation->local->steps->start(operation->local, &operation->plan, operation->children, &operation->err) < 0)
        destroy(&operation->plan, &(struct error){0});
}

static void create_succeeded(struct operation *operation) {
    struct sandbox_ref ref = backend_ref(&operation->local->site, operation->plan.id);
    operation->created(operation->arg, &ref, NULL);
}

void local_site_create(struct site *site, const struct sandbox_spec *spec, created_fn *created, void *arg) {
    const struct local_site *local = (struct local_site *)site;
    if (value_get(spec->stated, "cpus") && !local->machine.cgroups.folders[CONTROLLER_CPU]) {
        struct error err;
        error_set(&err, ERROR_INVALID, "sandbox.cpus: cannot be enforced, because the worker may not make cgroups");
        created(arg, NULL, &err);
        return;
    }
    struct local_plan plan = {.id = text_copy(spec->id),
                              .folder = local_site_folder(site, spec->id),
                              .fleet = text_copy(spec->fleet),
                              .namespace = text_copy(spec->namespace),
                              .image = text_copy(value_get_text(spec->options, "image")),
                              .quota = quota_read(spec->options),
                              .proof = proof_variable(spec),
                              .writable = value_get_flag(spec->options, "writable"),
                              .for_one_job = spec->for_one_job,
                              .has_own_environment = value_get(spec->options, "workdir") ||
                                                     value_get(spec->options, "env") ||
                                                     value_get(spec->options, "hosts"),
                              .options = json_deep_copy(spec->options),
                              .snapshot = snapshot_hold(spec->snapshot),
                              .ephemeral = site->context->settings->embedded};
    run_on_thread(site, create_work,
                  &(struct operation){.succeeded = create_succeeded, .created = created, .arg = arg, .plan = plan});
}

static void destroy_work(void *arg) {
    struct operation *operation = arg;
    destroy(&operation->plan, &operation->err);
}

void local_site_destroy(struct site *site, const struct sandbox_ref *ref, done_fn *done, void *arg) {
    struct local_plan plan = {.id = text_copy(ref->id), .folder = local_site_folder(site, ref->id)};
    run_on_thread(site, destroy_work,
                  &(struct operation){.succeeded = report_success, .done = done, .arg = arg, .plan = plan});
}

static void snapshot_work(void *arg) {
    struct operation *operation = arg;
    const struct local_site *local = operation->local;
    operation->snapshot =
        local->steps->take_snapshot(&local->machine, &operation->plan, operation->count, &operation->err);
}

static void snapshot_succeeded(struct operation *operation) {
    operation->snapshot_taken(operation->arg, operation->snapshot, NULL);
}

void local_site_snapshot(struct site *site, const struct sandbox_ref *ref, int64_t count, snapshot_fn *done,
                         void *arg) {
    run_on_thread(site, snapshot_work,
                  &(struct operation){.succeeded = snapshot_succeeded,
                                      .snapshot_taken = done,
                                      .arg = arg,
                                      .timeout_ms = SNAPSHOT_TIMEOUT_MS,
                                      .count = count,
                                      .plan = {.folder = local_site_folder(site, ref->id)}});
}

static void list_work(void *arg) {
    struct operation *operation = arg;
    run_dir_list(operation->local->run_dir, operation->plan.fleet, operation->plan.namespace, &operation->ids);
    changes_dir_sweep(operation->plan.changes_dir);
}

static void list_succeeded(struct operation *operation) {
    struct sandbox_ref *refs = memory_zeroed((operation->ids.count + 1) * sizeof *refs);
    for (size_t i = 0; i < operation->ids.count; i++)
        refs[i] = backend_ref(&operation->local->site, operation->ids.items[i]);
    operation->listed(operation->arg, refs, operation->ids.count, NULL);
    free(refs);
}

void local_site_list(struct site *site, const char *fleet, const char *namespace, site_listed_fn *listed, void *arg) {
    struct local_plan plan = {.fleet = text_copy(fleet), .namespace = text_copy(namespace)};
    run_on_thread(site, list_work,
                  &(struct operation){.succeeded = list_succeeded, .listed = listed, .arg = arg, .plan = plan});
}

struct local_site *local_site_open(const struct backend *backend, const struct local_steps *steps,
                                   struct backend_context *context, const char *address, struct error *err) {
    if (address) {
        error_set(err, ERROR_INVALID, "a run directory cannot be reached from elsewhere");
        return NULL;
    }
    const char *run_dir = context->settings->run_dir;
    struct local_site *local = memory_zeroed(sizeof *local);
    *local = (struct local_site){.site = {.backend = backend, .context = context, .local = true},
                                 .steps = steps,
                                 .run_dir =
                                     steps->folder ? text_format("%s/%s", run_dir, steps->folder) : text_copy(run_dir),
                                 .top_dir = text_copy(run_dir),
                                 .changes_dir = text_copy(context->settings->changes_dir),
                                 .threads = threads_open(context->loop, THREAD_LIMIT),
                                 .snapshot_threads = threads_open(context->loop, SNAPSHOT_THREAD_LIMIT)};
    local->site.total_mb = MAX(free_memory_total_mb(PROC_FOLDER), 0);
    uv_timer_init(context->loop, &local->reaper);
    local->reaper.data = local;
    return local;
}

static void free_site(uv_handle_t *reaper) {
    struct local_site *local = reaper->data;
    local_machine_free(&local->machine);
    if (local->templates)
        local->steps->close_templates(local->templates);
    buffer_free(&local->children);
    free(local->top_dir);
    free(local->run_dir);
    free(local->changes_dir);
    free(local);
}

static void on_threads_closed(void *arg) {
    struct local_site *local = arg;
    reap(&local->reaper);
    uv_close((uv_handle_t *)&local->reaper, free_site);
}

static void close_snapshot_threads(void *arg) {
    struct local_site *local = arg;
    threads_close(local->snapshot_threads, on_threads_closed, local);
}

void local_site_close(struct site *site) {
    threads_close(((struct local_site *)site)->threads, close_snapshot_threads, site);
}
