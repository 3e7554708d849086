#include "worker/guest/checkpoint/variables.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/statfs.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/guest/io.h"

#define WORK_MS 60000
#define GRACE_MS 20000
#define INTERRUPT_EVERY_MS 500
#define LOST_MAX_NAMES 1000 /* From one kernel. With the next limit, it keeps the answer within a frame. */
#define LOST_NAME_MAX_BYTES 800
#define SPARE_BYTES ((int64_t)24 << 20)
#define UNREPORTED_LOSS "lost" /* A file: a kernel has died, and no result has said so. */

void variables_init(struct variables *variables, struct sandbox *sandbox, struct kernels *kernels) {
    *variables = (struct variables){
        .sandbox = sandbox, .kernels = kernels, .folder = text_format("%s/variables", sandbox->config->state)};
}

static char *path_of(const struct variables *variables, const char *name) {
    return text_format("%s/%s", variables->folder, name);
}

static void leave_empty(const struct variables *variables, const char *name) {
    scoped_text char *path = path_of(variables, name);
    tree_remove(AT_FDCWD, path);
    mknod(path, S_IFREG | 0644, 0);
}

void variables_discard(struct variables *variables) {
    tree_remove(AT_FDCWD, variables->folder);
}

void variables_begin(struct variables *variables, bool loading) {
    variables->loading = loading;
    variables->cancelled = false;
    variables->next = 0;
    json_decref(variables->lost);
    variables->lost = must(json_array());
    if (loading) {
        scoped_text char *path = path_of(variables, UNREPORTED_LOSS);
        variables->kernels->lost |= access(path, F_OK) == 0;
        return;
    }
    variables_discard(variables);
    free(sandbox_folder(variables->sandbox, "variables"));
    if (variables->kernels->lost)
        leave_empty(variables, UNREPORTED_LOSS);
}

/* -1 unless the folder's files are held in memory. */
static int64_t bytes_in_memory(const char *path) {
    struct statfs info;
    if (statfs(path, &info) < 0 || info.f_type != TMPFS_MAGIC)
        return -1;
    return (int64_t)(info.f_blocks - info.f_bfree) * info.f_bsize;
}

/* A file that outgrew the sandbox's memory would get the kernel killed. Under a limit, only a variable is lost.
 * The other kernels do not survive SIGXFSZ. */
static void limit_file(struct variables *variables) {
    const struct kernel *kernel = variables->kernel;
    int64_t used = bytes_in_memory(variables->folder);
    struct rlimit limit;
    if (used < 0 || kernel->language->dialect != DIALECT_JSON || prlimit(kernel->pid, RLIMIT_FSIZE, NULL, &limit) < 0)
        return;
    int64_t in_workspace = bytes_in_memory(variables->sandbox->workspace.path);
    used += MAX(in_workspace, 0) + SPARE_BYTES;
    for (const struct kernel *each = variables->kernels->items; each->language; each++) {
        scoped_text char *path = text_format("/proc/%d/status", each->pid);
        scoped_fd int fd = each->pid ? open(path, O_RDONLY | O_CLOEXEC) : -1;
        used += io_read_number(fd, "RssAnon:") * 1024;
    }
    int64_t room = MAX((sandbox_memory_mb(variables->sandbox) << 20) - used, (int64_t)MIB);
    variables->file_limit = limit.rlim_cur;
    limit.rlim_cur = MIN(limit.rlim_cur, (rlim_t)room);
    variables->limited = prlimit(kernel->pid, RLIMIT_FSIZE, &limit, NULL) == 0;
}

static void release(struct variables *variables) {
    struct kernel *kernel = variables->kernel;
    struct rlimit limit;
    if (variables->limited && !kernel->exited && prlimit(kernel->pid, RLIMIT_FSIZE, NULL, &limit) == 0) {
        limit.rlim_cur = variables->file_limit;
        prlimit(kernel->pid, RLIMIT_FSIZE, &limit, NULL);
    }
    variables->limited = false;
    variables->kernel = NULL;
    if (kernel->exited)
        kernels_discard(variables->kernels, kernel);
}

static void add_lost(struct variables *variables, const json_t *names) {
    size_t count = json_array_size(names), added = 0;
    for (size_t i = 0; i < count && added < LOST_MAX_NAMES; i++) {
        json_t *name = json_array_get(names, i);
        if (value_is_text(name) && json_string_length(name) <= LOST_NAME_MAX_BYTES)
            added += json_array_append(variables->lost, name) == 0;
    }
    if (added < count)
        json_array_append_new(variables->lost, json_sprintf("... and %zu more", count - added));
}

/* done is NULL if the kernel died. */
static void conclude(struct variables *variables, const json_t *done) {
    struct kernel *kernel = variables->kernel;
    const char *language = kernel->language->name;
    bool failed = value_get_int(done, "exit_code", 1) != 0;
    kernel_drain_output(kernel);
    if (variables->loading) {
        scoped_text char *path = path_of(variables, language);
        unlink(path);
        kernel->used = !failed;
        if (failed)
            json_array_append_new(variables->lost, json_sprintf("all %s variables", language));
        else
            add_lost(variables, value_get(done, "lost"));
    } else if (failed) {
        leave_empty(variables, language);
    }
    release(variables);
}

static void set_deadline(struct variables *variables, int64_t at_ms) {
    variables->wake_ms = at_ms;
    variables->kill_ms = at_ms + GRACE_MS;
}

static int select_kernel(struct variables *variables, struct kernel *kernel, int64_t now_ms, struct error *err) {
    scoped_text char *path = path_of(variables, kernel->language->name);
    if (variables->loading ? access(path, F_OK) < 0 : !kernel->used)
        return 0;
    if (kernel->state == KERNEL_DOWN && kernel_start(kernel, variables->sandbox, err) < 0)
        return -1;
    variables->kernel = kernel;
    variables->asked = false;
    set_deadline(variables, now_ms + WORK_MS);
    return 0;
}

static int ask(struct variables *variables, int64_t now_ms, struct error *err) {
    /* Below zero, where no job's count is. */
    scoped_json json_t *request =
        value_pack("{sssIso}", "type", variables->loading ? "load" : "save", "count", (json_int_t)--variables->count,
                   "path", json_sprintf("%s/%s", variables->folder, variables->kernel->language->name));
    if (!variables->loading)
        limit_file(variables);
    variables->asked = variables->kernels->have_run_code = true;
    set_deadline(variables, now_ms + WORK_MS);
    return kernel_send(variables->kernel, request, err);
}

/* Returns as variables_advance() does, for the current kernel. */
static int advance_kernel(struct variables *variables, int64_t now_ms, struct error *err) {
    struct kernel *kernel = variables->kernel;
    for (json_t *received; (received = kernel_receive(kernel));) {
        scoped_json json_t *message = received;
        if (value_has_text(message, "type", "done") && value_get_int(message, "count", 0) == variables->count) {
            conclude(variables, message);
            return 1;
        }
    }
    if (!variables->asked && kernel->state == KERNEL_READY)
        return ask(variables, now_ms, err);
    if (!variables->asked && (kernel->exited || now_ms >= variables->wake_ms))
        return error_set(err, ERROR_TRANSIENT, "the %s interpreter did not start", kernel->language->name);
    if (kernel->exited) {
        conclude(variables, NULL);
        return 1;
    }
    if (now_ms >= variables->wake_ms) {
        kernel_signal(kernel, now_ms >= variables->kill_ms ? SIGKILL : SIGINT);
        variables->wake_ms = now_ms + INTERRUPT_EVERY_MS;
    }
    return 0;
}

int variables_advance(struct variables *variables, int64_t now_ms, struct error *err) {
    for (;;) {
        int progress = variables->kernel ? advance_kernel(variables, now_ms, err) : 1;
        if (progress < 0)
            release(variables);
        if (progress <= 0)
            return progress;
        struct kernel *kernel = &variables->kernels->items[variables->next];
        if (variables->cancelled || !kernel->language)
            return 1;
        variables->next++;
        if (select_kernel(variables, kernel, now_ms, err) < 0)
            return -1;
    }
}

void variables_cancel(struct variables *variables) {
    int64_t soon_ms = clock_steady_ms() + INTERRUPT_EVERY_MS;
    variables->cancelled = true;
    if (variables->kernel && variables->kill_ms > soon_ms + GRACE_MS)
        set_deadline(variables, soon_ms);
}
