#include "worker/sandbox/gvisor/runsc.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/wait.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/run_dir.h"

#define VERSION_TIMEOUT_MS 20000
#define VERSION_MAX_BYTES 128

static void pass_standard(struct launch *launch, int stdin_fd, int stdout_fd, int stderr_fd) {
    const int fds[] = {stdin_fd, stdout_fd, stderr_fd};
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        launch_pass(launch, fds[i] >= 0 ? fds[i] : small_file_in_memory("", 0));
}

/* The state's path is relative, because it has a socket in it, and a socket's path ends at 108 bytes. runsc gives its
 * standard streams to the sandbox's user, so none of them may be the machine's /dev/null. */
void runsc_begin(struct launch *launch, const struct local_machine *machine, const char *folder, int stdin_fd) {
    pass_standard(launch, stdin_fd, -1, run_folder_open_log(folder, &(struct error){0}));
    launch->folder = folder;
    launch_add(launch, machine->program, "--root=state", "--ignore-cgroups", "--platform=systrap", NULL);
}

/* Returns its status, or -1. */
static int start_and_wait(struct launch *launch, int64_t timeout_ms, struct error *err) {
    pid_t child = launch_start(launch, err);
    if (child < 0)
        return -1;
    scoped_fd int process = pidfd_open(child, 0);
    int ended =
        process < 0 ? -1 : (int)TEMP_FAILURE_RETRY(poll(&(struct pollfd){process, POLLIN, 0}, 1, (int)timeout_ms));
    if (ended < 0)
        error_errno(err, "wait for runsc");
    else if (!ended)
        error_set(err, ERROR_TRANSIENT, "runsc did not finish in %lld s", (long long)timeout_ms / 1000);
    if (ended <= 0)
        kill(child, SIGKILL);
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    return ended > 0 ? status : -1;
}

int runsc_run(struct launch *launch, int64_t timeout_ms, struct error *err) {
    int status = start_and_wait(launch, timeout_ms, err);
    if (status <= 0)
        return status;
    scoped_text char *log = small_file_read(launch->folder, "log");
    const char *last = log ? strrchr(log, '\n') : NULL;
    return error_set(err, ERROR_SYSTEM, "runsc failed: %s", last ? last + 1 : log && *log ? log : "it gave no reason");
}

int runsc_find_version(struct local_machine *machine, struct error *err) {
    __attribute__((cleanup(launch_free))) struct launch launch = {.folder = "/"};
    scoped_fd int output = small_file_in_memory("", 0);
    pass_standard(&launch, -1, fcntl(output, F_DUPFD_CLOEXEC, 0), -1);
    launch_add(&launch, machine->program, "--version", NULL);
    if (start_and_wait(&launch, VERSION_TIMEOUT_MS, err) < 0)
        return -1;
    char text[VERSION_MAX_BYTES] = "";
    const char *version = pread(output, text, sizeof text - 1, 0) > 0 ? text_after(text, "runsc version ") : NULL;
    if (!version)
        return error_set(err, ERROR_INVALID, "%s does not tell its version as runsc does", machine->program);
    machine->version = memory_copy(version, strcspn(version, "\n"));
    return 0;
}
