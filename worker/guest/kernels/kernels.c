#include "worker/guest/kernels/kernels.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/processes.h"

#define KILL_WAIT_MS 5000

void kernels_init(struct kernels *kernels) {
    *kernels = (struct kernels){0};
    for (const struct language *language = languages; language->name; language++)
        kernel_init(&kernels->items[kernels->count++], language);
    kernel_init(&kernels->items[kernels->count++], NULL);
    kernels->first_named = kernels->count;
}

const char *kernel_name(const struct kernel *kernel) {
    return kernel->name ? kernel->name : kernel->language->name;
}

struct kernel *kernels_find(struct kernels *kernels, const char *name) {
    for (struct kernel *kernel = kernels->items; kernel < kernels->items + kernels->count; kernel++)
        if (kernel->language && strcmp(kernel_name(kernel), name) == 0)
            return kernel;
    return NULL;
}

struct kernel *kernels_command(struct kernels *kernels) {
    return &kernels->items[kernels->first_named - 1];
}

struct kernel *kernels_add(struct kernels *kernels, const char *name, const struct language *language,
                           const char *cwd) {
    size_t index = kernels->first_named;
    while (index < kernels->count && kernels->items[index].language)
        index++;
    if (index == kernels->first_named + KERNELS_MAX_NAMED)
        return NULL;
    kernels->count += index == kernels->count;
    struct kernel *kernel = &kernels->items[index];
    kernel_init(kernel, language);
    kernel->name = text_copy(name);
    kernel->cwd = cwd ? text_copy(cwd) : NULL;
    return kernel;
}

void kernels_stop(struct kernels *kernels, struct kernel *kernel) {
    if (kernel->state != KERNEL_DOWN && !kernel->exited)
        killpg(kernel->child, SIGKILL);
    kernel->used = false;
    kernels_discard(kernels, kernel);
}

void kernels_remove(struct kernels *kernels, struct kernel *kernel) {
    kernels_stop(kernels, kernel);
    if (!kernel->name)
        return;
    free(kernel->name);
    free(kernel->cwd);
    kernel_init(kernel, NULL);
}

static void note_exit(struct kernel *kernel, int status, const struct rusage *usage) {
    kernel->exited = true;
    kernel->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    kernel->exit_code = kernel->signal ? 128 + kernel->signal : WEXITSTATUS(status);
    if (kernel->nested && kernel->exit_code > 128 && kernel->exit_code < 128 + NSIG)
        kernel->signal = kernel->exit_code - 128; /* As bwrap passes it on. */
    kernel->final_cpu_us = process_used_cpu_us(usage);
    kernel->final_peak_bytes = usage->ru_maxrss * 1024;
    /* Code can fill these files, and the guest may need their memory to finish the job. */
    io_replace(kernel->stdin_fd, "", 0);
    io_replace(kernel->cell_fd, "", 0);
}

void kernels_take_exit(struct kernels *kernels, pid_t child, int status, const struct rusage *used) {
    for (size_t i = 0; i < kernels->count; i++)
        if (kernels->items[i].child == child && !kernels->items[i].exited)
            note_exit(&kernels->items[i], status, used);
}

/* Code can keep a killed kernel from being reaped, by tracing it or by posing as it while it starts. Its job must
 * still end, so the kernel then counts as exited. */
static void stop_waiting_for(struct kernel *kernel, int64_t now_ms) {
    if (kernel->exited || !kernel->killed_ms || now_ms < kernel->killed_ms + KILL_WAIT_MS)
        return;
    kill(kernel->child, SIGKILL);
    note_exit(kernel, W_EXITCODE(0, SIGKILL), &(struct rusage){0});
}

static void close_orphan_pipe(struct kernels *kernels, size_t index) {
    close(kernels->orphan_pipes[index]);
    memmove(kernels->orphan_pipes + index, kernels->orphan_pipes + index + 1,
            (--kernels->orphan_pipe_count - index) * sizeof(int));
}

void kernels_discard(struct kernels *kernels, struct kernel *kernel) {
    kernels->lost |= kernel->used && kernel->language;
    for (size_t stream = 0; stream < 2; stream++) {
        if (kernel->output_fds[stream] < 0)
            continue;
        if (kernels->orphan_pipe_count == KERNELS_MAX_ORPHAN_PIPES)
            close_orphan_pipe(kernels, 0);
        kernels->orphan_pipes[kernels->orphan_pipe_count++] = take_fd(&kernel->output_fds[stream]);
    }
    kernel_close(kernel);
}

void kernels_watch(const struct kernels *kernels, struct watches *watches, int64_t now_ms) {
    for (size_t i = 0; i < kernels->count; i++)
        kernel_watch(&kernels->items[i], watches, now_ms);
    for (size_t i = 0; i < kernels->orphan_pipe_count; i++)
        watches_add(watches, kernels->orphan_pipes[i], POLLIN);
}

void kernels_pump(struct kernels *kernels, const struct kernel *busy, const struct watches *watches, int64_t now_ms) {
    for (size_t i = kernels->orphan_pipe_count; i-- > 0;) {
        char discarded[16 * KIB];
        if (watches_readable(watches, kernels->orphan_pipes[i]) &&
            read(kernels->orphan_pipes[i], discarded, sizeof discarded) == 0)
            close_orphan_pipe(kernels, i);
    }
    for (struct kernel *kernel = kernels->items; kernel < kernels->items + kernels->count; kernel++) {
        if (kernel->state == KERNEL_DOWN)
            continue;
        stop_waiting_for(kernel, now_ms);
        kernel_pump(kernel, watches, now_ms);
        if (kernel == busy)
            continue;
        for (json_t *message; (message = kernel_receive(kernel));)
            json_decref(message);
        if (kernel->exited || kernel->from_fd < 0)
            kernels_discard(kernels, kernel);
    }
}

void kernels_end_all(struct kernels *kernels) {
    processes_kill_all();
    for (size_t i = 0; i < kernels->count; i++)
        kernel_close(&kernels->items[i]);
    while (kernels->count > kernels->first_named)
        kernels_remove(kernels, &kernels->items[--kernels->count]);
    kernels->lost = false;
}
