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
#include "common/wire/codec.h"
#include "worker/guest/checkpoint/volumes.h"
#include "worker/guest/io.h"
#include "worker/guest/process/platform.h"

#define WORK_MS 60000
#define GRACE_MS 20000
#define INTERRUPT_EVERY_MS 500
#define LOST_MAX_NAMES 1000 /* From one kernel. With the next limit, it keeps the answer within a frame. */
#define LOST_NAME_MAX_BYTES 800
#define SPARE_BYTES ((int64_t)24 << 20)
#define UNREPORTED_LOSS "lost"      /* A file: a kernel has died, and no result has said so. */
#define NAMED_LIST "interpreters-1" /* A file: a JSON list of {name, language, cwd}. The number is its version. */
#define USED_VOLUMES "volumes-1"    /* A file: a JSON list of paths. See volumes.h. */
#define NAMED_LIST_MAX_BYTES MIB

void variables_init(struct variables *variables, struct sandbox *sandbox, struct kernels *kernels) {
    *variables = (struct variables){
        .sandbox = sandbox, .kernels = kernels, .folder = text_format("%s/variables", sandbox->config->state)};
}

static char *path_of(const struct variables *variables, const char *name) {
    return text_format("%s/%s", variables->folder, name);
}

static char *file_of(const struct variables *variables, const struct kernel *kernel) {
    if (!kernel->name)
        return text_copy(kernel->language->name);
    size_t number = 0;
    for (const struct kernel *each = variables->kernels->items; each < kernel; each++)
        number += each->name != NULL;
    return text_format("interpreter-%zu", number);
}

static char *path_for(const struct variables *variables, const struct kernel *kernel) {
    scoped_text char *file = file_of(variables, kernel);
    return path_of(variables, file);
}

/* Fails with errno. */
static int write_named_list(const struct variables *variables) {
    const struct kernels *kernels = variables->kernels;
    scoped_json json_t *list = must(json_array());
    for (const struct kernel *each = kernels->items; each < kernels->items + kernels->count; each++)
        if (each->name)
            json_array_append_new(list, value_pack("{sossso*}", "name", value_text(each->name, strlen(each->name)),
                                                   "language", each->language->name, "cwd",
                                                   each->cwd ? value_text(each->cwd, strlen(each->cwd)) : NULL));
    if (!json_array_size(list))
        return 0;
    scoped_buffer struct buffer text = {0};
    codec_encode(ENCODING_JSON, list, &text);
    scoped_text char *path = path_of(variables, NAMED_LIST);
    tree_remove(AT_FDCWD, path);
    scoped_fd int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    return fd < 0 ? -1 : io_write_all(fd, text.data, text.len);
}

/* Code could have written the file, so it stops at the first entry that makes no sense. */
static void read_named_list(struct variables *variables) {
    scoped_text char *path = path_of(variables, NAMED_LIST);
    scoped_buffer struct buffer text = {0};
    scoped_fd int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || io_read_at(fd, 0, NAMED_LIST_MAX_BYTES, &text) < 0)
        return;
    scoped_json json_t *list = codec_decode(ENCODING_JSON, text.data, text.len, &(struct error){0});
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        const char *name = value_get_text(entry, "name"), *stated = value_get_text(entry, "language");
        const struct language *language = stated ? language_find(stated) : NULL;
        if (!name || !language || kernels_find(variables->kernels, name) ||
            !kernels_add(variables->kernels, name, language, value_get_text(entry, "cwd")))
            return;
    }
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
        read_named_list(variables);
        scoped_text char *note = path_of(variables, USED_VOLUMES);
        volumes_read_note(note, variables->lost);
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
    for (const struct kernel *each = variables->kernels->items;
         each < variables->kernels->items + variables->kernels->count; each++) {
        scoped_text char *path = text_format("/proc/%d/status", each->pid);
        scoped_fd int fd = each->pid ? open(path, O_RDONLY | O_CLOEXEC) : -1;
        used += io_read_number(fd, platform_is_gvisor() ? "VmRSS:" : "RssAnon:") * 1024;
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

/* Adds a kernel's lost variables to the list. Those of a named interpreter are listed as NAME: VARIABLE. */
static void add_lost(struct variables *variables, const json_t *names) {
    const char *owner = variables->kernel->name;
    size_t count = json_array_size(names), added = 0;
    for (size_t i = 0; i < count && added < (owner ? LOST_MAX_NAMES / KERNELS_MAX_NAMED : LOST_MAX_NAMES); i++) {
        json_t *name = json_array_get(names, i);
        if (value_is_text(name) && json_string_length(name) <= LOST_NAME_MAX_BYTES)
            added +=
                json_array_append_new(variables->lost, owner ? json_sprintf("%s: %s", owner, json_string_value(name))
                                                             : json_incref(name)) == 0;
    }
    if (added < count)
        json_array_append_new(variables->lost, json_sprintf("... and %zu more", count - added));
}

/* done is NULL if the kernel died. */
static void conclude(struct variables *variables, const json_t *done) {
    struct kernel *kernel = variables->kernel;
    scoped_text char *file = file_of(variables, kernel);
    bool failed = value_get_int(done, "exit_code", 1) != 0;
    kernel_drain_output(kernel);
    if (variables->loading) {
        scoped_text char *path = path_of(variables, file);
        unlink(path);
        kernel->used = !failed;
        if (failed)
            json_array_append_new(variables->lost, json_sprintf("all %s variables", kernel_name(kernel)));
        else
            add_lost(variables, value_get(done, "lost"));
    } else if (failed) {
        leave_empty(variables, file);
    }
    release(variables);
}

static void set_deadline(struct variables *variables, int64_t at_ms) {
    variables->wake_ms = at_ms;
    variables->kill_ms = at_ms + GRACE_MS;
}

static int select_kernel(struct variables *variables, struct kernel *kernel, int64_t now_ms, struct error *err) {
    scoped_text char *path = path_for(variables, kernel);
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
    scoped_text char *path = path_for(variables, variables->kernel);
    /* The request's count is negative, so that it cannot match a job's count. */
    scoped_json json_t *request = value_pack("{sssIso}", "type", variables->loading ? "load" : "save", "count",
                                             (json_int_t)--variables->count, "path", json_string(path));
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

static int write_lists(const struct variables *variables, struct error *err) {
    scoped_text char *note = path_of(variables, USED_VOLUMES);
    if (write_named_list(variables) < 0 || volumes_write_note(variables->sandbox->config->volumes, note) < 0)
        return error_errno(err, "list the interpreters and volumes");
    return 1;
}

int variables_advance(struct variables *variables, int64_t now_ms, struct error *err) {
    for (;;) {
        int progress = variables->kernel ? advance_kernel(variables, now_ms, err) : 1;
        if (progress < 0)
            release(variables);
        if (progress <= 0)
            return progress;
        if (variables->cancelled)
            return 1;
        if (variables->next == variables->kernels->count)
            return variables->loading ? 1 : write_lists(variables, err);
        struct kernel *kernel = &variables->kernels->items[variables->next++];
        if (kernel->language && select_kernel(variables, kernel, now_ms, err) < 0)
            return -1;
    }
}

void variables_cancel(struct variables *variables) {
    int64_t soon_ms = clock_steady_ms() + INTERRUPT_EVERY_MS;
    variables->cancelled = true;
    if (variables->kernel && variables->kill_ms > soon_ms + GRACE_MS)
        set_deadline(variables, soon_ms);
}
