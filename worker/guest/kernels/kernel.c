#include "worker/guest/kernels/kernel.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/base/memory.h"
#include "common/wire/codec.h"
#include "worker/guest/io.h"
#include "worker/guest/kernels/bash.h"
#include "worker/guest/kernels/pip.h"
#include "worker/guest/kernels/r_source.h"
#include "worker/guest/process/headroom.h"
#include "worker/guest/process/processes.h"

#define DIAGNOSTIC_MAX_BYTES 350
#define LAST_READS 64
/* After a message or a small read, the guest leaves output in the pipe for this long, so that it does not wake for
 * every small write. This never delays `done`. */
#define QUIET_MS 2
#define SMALL_READ_BYTES (8 * KIB)

enum { STDIN_SLOT, STDOUT_SLOT, STDERR_SLOT, IN_SLOT, OUT_SLOT, CELL_SLOT, SCRATCH_SLOT };

static char chunk[IO_CHUNK_BYTES];

void kernel_init(struct kernel *kernel, const struct language *language) {
    *kernel = (struct kernel){.language = language,
                              .to_fd = -1,
                              .from_fd = -1,
                              .output_fds = {-1, -1},
                              .stdin_fd = -1,
                              .stdin_view_fd = -1,
                              .cell_fd = -1,
                              .statm_fd = -1,
                              .forked_fd = -1};
}

void kernel_signal(struct kernel *kernel, int number) {
    if (kernel->state == KERNEL_DOWN || kernel->exited)
        return;
    kill(kernel->pid ? kernel->pid : kernel->child, number);
    if (number == SIGKILL && !kernel->killed_ms)
        kernel->killed_ms = clock_steady_ms();
}

void kernel_close(struct kernel *kernel) {
    kernel_signal(kernel, SIGKILL);
    kernel_drop_stdin_file(kernel);
    int *fds[] = {&kernel->to_fd,    &kernel->from_fd,       &kernel->output_fds[0], &kernel->output_fds[1],
                  &kernel->stdin_fd, &kernel->stdin_view_fd, &kernel->cell_fd,       &kernel->statm_fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        close_fd(fds[i]);
    buffer_free(&kernel->diagnostic);
    buffer_free(&kernel->unsent);
    buffer_free(&kernel->channel.in);
    char *name = kernel->name, *cwd = kernel->cwd;
    kernel_init(kernel, kernel->language);
    kernel->name = name;
    kernel->cwd = cwd;
}

static int open_channel(struct kernel *kernel, int theirs[]) {
    if (kernel->language->dialect == DIALECT_R)
        return io_open_pipe(&kernel->to_fd, &theirs[IN_SLOT], true) |
               io_open_pipe(&kernel->from_fd, &theirs[OUT_SLOT], false);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    kernel->to_fd = ends[0];
    kernel->from_fd = fcntl(ends[0], F_DUPFD_CLOEXEC, 0);
    theirs[IN_SLOT] = ends[1];
    theirs[OUT_SLOT] = fcntl(ends[1], F_DUPFD_CLOEXEC, 0);
    if (kernel->language->dialect == DIALECT_BASH) {
        kernel->cell_fd = memfd_create("cell", MFD_CLOEXEC);
        theirs[CELL_SLOT] = fcntl(kernel->cell_fd, F_DUPFD_CLOEXEC, 0);
        theirs[SCRATCH_SLOT] = memfd_create("scratch", MFD_CLOEXEC);
    }
    io_refuse_descriptors(kernel->from_fd);
    return setsockopt(kernel->from_fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
}

/* The child's stdin is input_fd, or if that is -1, the text in `input`. */
static int launch(struct kernel *kernel, const struct sandbox *sandbox, struct spawn *spawn, int input_fd,
                  const json_t *input, struct error *err) {
    assert(kernel->state == KERNEL_DOWN);
    int *theirs = spawn->fds;
    memset(theirs, -1, sizeof spawn->fds);
    kernel->stdin_fd = memfd_create("stdin", MFD_CLOEXEC);
    kernel->stdin_view_fd = io_reopen(kernel->stdin_fd, O_RDONLY);
    theirs[STDIN_SLOT] = fcntl(input_fd >= 0 ? input_fd : kernel->stdin_view_fd, F_DUPFD_CLOEXEC, 0);
    pid_t child = -1;
    if (theirs[STDIN_SLOT] < 0 || io_open_pipe(&kernel->output_fds[0], &theirs[STDOUT_SLOT], false) < 0 ||
        io_open_pipe(&kernel->output_fds[1], &theirs[STDERR_SLOT], false) < 0 ||
        (kernel->language && open_channel(kernel, theirs) < 0))
        error_errno(err, "make descriptors");
    else if (kernel_set_stdin(kernel, input, err) == 0)
        child = spawn_start(sandbox, spawn, err);
    for (size_t i = 0; i < SPAWN_MAX_FDS; i++)
        close_fd(&theirs[i]);
    if (child < 0) {
        kernel_close(kernel);
        return -1;
    }
    kernel->child = child;
    kernel->nested = sandbox->config->bwrap;
    kernel->state = kernel->language ? KERNEL_STARTING : KERNEL_READY;
    return 0;
}

static int launch_anew(struct kernel *kernel, const struct sandbox *sandbox, struct error *err) {
    scoped_json json_t *argv = NULL, *env = NULL;
    if (language_prepare(kernel->language, sandbox, &argv, &env, err) < 0)
        return -1;
    if (kernel->cwd) { /* If code has removed or locked that folder, it starts in the workdir. */
        int launched =
            launch(kernel, sandbox, &(struct spawn){.argv = argv, .env = env, .cwd = kernel->cwd}, -1, NULL, err);
        if (launched == 0 || err->kind != ERROR_INVALID)
            return launched;
    }
    return launch(kernel, sandbox, &(struct spawn){.argv = argv, .env = env}, -1, NULL, err);
}

int kernel_start(struct kernel *kernel, const struct sandbox *sandbox, struct error *err) {
    if (kernel->language == &languages[0])
        pip_offer(sandbox);
    scoped_fd int forked_fd = take_fd(&kernel->forked_fd);
    bool forked = forked_fd > 0 && launch(kernel, sandbox, &(struct spawn){.forked_fd = forked_fd}, -1, NULL, err) == 0;
    if (!forked && launch_anew(kernel, sandbox, err) < 0)
        return -1;
    kernel->lacks_files = forked;
    scoped_json json_t *setup = value_pack("{sssOsosssO*}", "type", "setup", "options", sandbox->options, "packages",
                                           json_sprintf("%s/packages", sandbox->config->state), "installs",
                                           sandbox->install_socket, "preload", sandbox->preload);
    return kernel_send(kernel, setup, err);
}

void kernel_write_driver(struct kernel *kernel, const struct sandbox *sandbox) {
    if (kernel->lacks_files)
        language_write_driver(kernel->language, sandbox, &(struct error){0});
    kernel->lacks_files = false;
}

int kernel_start_command(struct kernel *kernel, const struct sandbox *sandbox, struct spawn *spawn, int input_fd,
                         const json_t *input, struct error *err) {
    return launch(kernel, sandbox, spawn, input_fd, input, err);
}

int kernel_set_stdin_file(struct kernel *kernel, int fd, int64_t size, struct error *err) {
    kernel->has_stdin = true;
    kernel->stdin_file_bytes = size;
    headroom_count_memfd(size);
    if (ftruncate(kernel->stdin_fd, 0) < 0 || lseek(kernel->stdin_fd, 0, SEEK_SET) < 0 ||
        lseek(kernel->stdin_view_fd, 0, SEEK_SET) < 0)
        return error_errno(err, "store stdin");
    ssize_t sent = 1;
    for (off_t offset = 0; offset < size && sent > 0;)
        sent = sendfile(kernel->stdin_fd, fd, &offset, (size_t)(size - offset));
    return sent < 0 ? error_errno(err, "store stdin") : 0;
}

void kernel_drop_stdin_file(struct kernel *kernel) {
    if (!kernel->stdin_file_bytes)
        return;
    io_replace(kernel->stdin_fd, "", 0);
    headroom_count_memfd(-kernel->stdin_file_bytes);
    kernel->stdin_file_bytes = 0;
}

int kernel_set_stdin(struct kernel *kernel, const json_t *text, struct error *err) {
    size_t len;
    const char *bytes = value_bytes(text, &len);
    if (!len && !kernel->has_stdin)
        return 0;
    kernel->has_stdin = len > 0;
    if (io_replace(kernel->stdin_fd, bytes, len) < 0 || lseek(kernel->stdin_view_fd, 0, SEEK_SET) < 0)
        return error_errno(err, "store stdin");
    return 0;
}

static void flush(struct kernel *kernel) {
    if (io_send(kernel->to_fd, &kernel->unsent) < 0)
        buffer_free(&kernel->unsent); /* The kernel's exit, or the deadline, will end the job. */
}

int kernel_send(struct kernel *kernel, json_t *message, struct error *err) {
    assert(kernel->language && kernel->state != KERNEL_DOWN);
    switch (kernel->language->dialect) {
    case DIALECT_JSON:
        codec_encode(ENCODING_JSON, message, &kernel->unsent);
        buffer_append(&kernel->unsent, "\n", 1);
        break;
    case DIALECT_R:
        r_source_encode(message, &kernel->unsent);
        buffer_append(&kernel->unsent, "\n", 1);
        break;
    case DIALECT_BASH:
        if (bash_store_cell(kernel->cell_fd, message) < 0)
            return error_errno(err, "store the cell");
        bash_encode(message, &kernel->unsent);
        break;
    }
    flush(kernel);
    kernel->worked_unmeasured = true;
    kernel->quiet_until_ms = clock_steady_ms() + QUIET_MS;
    return 0;
}

/* Takes the first process that writes to the socket to be the interpreter. Bytes from any other process are dropped. */
static ssize_t read_socket(struct kernel *kernel, bool *own) {
    pid_t sender;
    ssize_t len = descriptors_receive_from(kernel->from_fd, chunk, sizeof chunk, &sender);
    if (!kernel->pid)
        kernel->pid = sender;
    *own = sender == kernel->pid;
    return len;
}

static bool read_channel(struct kernel *kernel) {
    bool own = true;
    ssize_t len =
        kernel->language->dialect == DIALECT_R ? read(kernel->from_fd, chunk, sizeof chunk) : read_socket(kernel, &own);
    if (len > 0 && own)
        buffer_append(&kernel->channel.in, chunk, (size_t)len);
    if (len == 0 || (len < 0 && errno != EAGAIN))
        close_fd(&kernel->from_fd);
    return len > 0;
}

static void become_ready(struct kernel *kernel, const json_t *ready) {
    const char *interpreter = value_get_text(ready, "interpreter");
    (void)snprintf(kernel->interpreter, sizeof kernel->interpreter, "%s", interpreter ? interpreter : "");
    if (!kernel->pid)
        kernel->pid = kernel->nested ? process_first_child(process_first_child(kernel->child)) : kernel->child;
    kernel_drain_output(kernel);
    buffer_free(&kernel->diagnostic);
    kernel->state = KERNEL_READY;
}

json_t *kernel_receive(struct kernel *kernel) {
    for (int reads = 0;;) {
        struct error err;
        json_t *message = NULL;
        int found = channel_next(&kernel->channel, kernel->result, kernel->count, &message, &err);
        if (found < 0) {
            buffer_printf(&kernel->diagnostic, "it sent what the guest cannot read: %.200s", err.message);
            kernel->out_of_memory = err.kind == ERROR_FULL;
            buffer_free(&kernel->channel.in);
            close_fd(&kernel->from_fd);
            kernel_signal(kernel, SIGKILL);
            return NULL;
        }
        if (found && kernel->state == KERNEL_READY)
            return message;
        if (value_has_text(message, "type", "ready"))
            become_ready(kernel, message);
        json_decref(message);
        if (!found && !(kernel->exited && kernel->from_fd >= 0 && reads++ < LAST_READS && read_channel(kernel)))
            return NULL;
    }
}

static size_t read_output(struct kernel *kernel, size_t stream) {
    ssize_t got = read(kernel->output_fds[stream], chunk, sizeof chunk);
    if (got == 0)
        close_fd(&kernel->output_fds[stream]);
    size_t len = got < 0 ? 0 : (size_t)got;
    if (kernel->result) {
        capture_append(&kernel->result->output[stream], chunk, len);
    } else if (kernel->state == KERNEL_STARTING) {
        buffer_append(&kernel->diagnostic, chunk, len);
        if (kernel->diagnostic.len > DIAGNOSTIC_MAX_BYTES)
            buffer_consume(&kernel->diagnostic, kernel->diagnostic.len - DIAGNOSTIC_MAX_BYTES);
    }
    return len;
}

void kernel_drain_output(struct kernel *kernel) {
    for (size_t stream = 0; stream < 2; stream++) {
        int left = 0;
        ioctl(kernel->output_fds[stream], FIONREAD, &left);
        for (size_t len = 1; left > 0 && len; left -= (int)len)
            len = read_output(kernel, stream);
    }
}

void kernel_watch(const struct kernel *kernel, struct watches *watches, int64_t now_ms) {
    watches_add(watches, kernel->from_fd, POLLIN);
    if (kernel->unsent.len)
        watches_add(watches, kernel->to_fd, POLLOUT);
    if (kernel->result && now_ms < kernel->quiet_until_ms) {
        watches_wake_at(watches, kernel->quiet_until_ms);
        return;
    }
    watches_add(watches, kernel->output_fds[0], POLLIN);
    watches_add(watches, kernel->output_fds[1], POLLIN);
}

void kernel_pump(struct kernel *kernel, const struct watches *watches, int64_t now_ms) {
    size_t len = 0;
    for (size_t stream = 0; stream < 2; stream++)
        if (watches_readable(watches, kernel->output_fds[stream]))
            len += read_output(kernel, stream);
    if (len && len < SMALL_READ_BYTES)
        kernel->quiet_until_ms = now_ms + QUIET_MS;
    flush(kernel);
    if (watches_readable(watches, kernel->from_fd))
        read_channel(kernel);
}
