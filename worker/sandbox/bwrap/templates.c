#include "worker/sandbox/bwrap/templates.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "common/base/clock.h"
#include "common/base/descriptors.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/bwrap/root.h"
#include "worker/sandbox/local/small_file.h"
#include "worker/sandbox/local/template_table.h"

#define FORK_TIMEOUT_MS 10000
#define ANSWER_MAX_BYTES 4096

struct template {
    pthread_mutex_t lock; /* Held while it starts, so that a burst waits for one template. */
    int fd;               /* -1 if it does not run. */
    bool failed;
    int64_t started_ms;
};

struct templates {
    struct template_table table;
    const struct text_list *preload;
    struct template items[2 * TEMPLATES_MAX]; /* For each place, the one for single jobs and the one for sessions. */
};

struct templates *templates_open(const struct text_list *preload) {
    struct templates *all = memory_zeroed(sizeof *all);
    *all = (struct templates){.table.lock = PTHREAD_MUTEX_INITIALIZER, .preload = preload};
    for (size_t i = 0; i < COUNT_OF(all->items); i++)
        all->items[i] = (struct template){.lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1};
    return all;
}

void templates_close(struct templates *all) {
    if (!all)
        return;
    for (size_t i = 0; i < COUNT_OF(all->items); i++)
        close_fd(&all->items[i].fd);
    template_table_free(&all->table);
    free(all);
}

static long long whole_cpus(const struct quota *quota) {
    return (quota->cpu_quota_us + CPU_PERIOD_US - 1) / CPU_PERIOD_US;
}

/* Single jobs get a leaner template, because what only sessions need makes each fork slower. With preloaded modules,
 * that saving is too small to be worth a second template. */
static bool is_for_sessions(const struct templates *all, const struct local_plan *plan) {
    return !plan->for_one_job || all->preload->count;
}

static struct template *find(struct templates *all, const struct local_plan *plan) {
    scoped_text char *key =
        text_format("%s %d %lld %s", plan->namespace, plan->quota.network, whole_cpus(&plan->quota), plan->image);
    int index = template_table_find(&all->table, key);
    return index < 0 ? NULL : &all->items[2 * (size_t)index + is_for_sessions(all, plan)];
}

/* Takes message. */
static bool send_message(int fd, json_t *message, const int *fds, size_t count) {
    scoped_text char *text = must(json_dumps(message, JSON_COMPACT));
    json_decref(message);
    return descriptors_send(fd, text, strlen(text), fds, count) == 0;
}

static bool is_readable(int fd, int timeout_ms) {
    int ready;
    while ((ready = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms)) < 0 && errno == EINTR)
        continue;
    return ready > 0;
}

/* Returns the sender, or 0 if nothing has come. */
static pid_t read_answer(int fd, char text[ANSWER_MAX_BYTES]) {
    pid_t sender;
    ssize_t len = descriptors_receive_from(fd, text, ANSWER_MAX_BYTES - 1, &sender);
    text[len > 0 ? len : 0] = '\0';
    return len > 0 ? sender : 0;
}

static int open_pair(int *theirs) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    setsockopt(ends[0], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    *theirs = ends[1];
    return ends[0];
}

static json_t *setup_message(const struct templates *all, const struct local_machine *machine,
                             const struct local_plan *plan) {
    scoped_buffer struct buffer filter = {0};
    for (size_t i = 0; i < machine->filter.len; i++)
        buffer_printf(&filter, "%02x", (unsigned char)machine->filter.data[i]);
    return value_pack("{sosssssbsbsisi}", "preload", text_list_value(all->preload), "filter", filter.data, "path",
                      SYSTEM_PATH, "network", plan->quota.network, "for_sessions", is_for_sessions(all, plan), "clone",
                      SYS_clone, "idle_s", TEMPLATE_MAX_AGE_MS / 1000);
}

static void give_up(struct template *template, const struct local_plan *plan, const char *reason) {
    if (!template->failed)
        template_log_failure(plan, reason);
    close_fd(&template->fd);
    template->failed = true;
}

/* It shares the worker's PID namespace, so that its death ends none of its sandboxes. It has no seccomp filter, which
 * would forbid it to make them. */
static void start(struct templates *all, struct template *template, const struct local_machine *machine,
                  const struct local_plan *plan, pid_t *child) {
    __attribute__((cleanup(launch_free))) struct launch launch = {0};
    scoped_fd int log_fd = small_file_in_memory("", 0);
    int theirs = -1;
    struct error err;
    template->started_ms = clock_steady_ms();
    template->fd = open_pair(&theirs);
    bwrap_begin(&launch, machine, plan, dup(log_fd));
    launch_pass(&launch, theirs);
    struct quota quota = {.disk_bytes = 64 * MIB, .network = plan->quota.network};
    if (bwrap_root_add(&launch, plan->image, &quota, &err) == 0) {
        launch_add(&launch, SANDBOX_GUEST_PATH, "template", "--cpus", NULL);
        launch_addf(&launch, "%lld", whole_cpus(&plan->quota));
        *child = launch_start(&launch, &err);
    }
    if (*child <= 0) { /* Starting Bubblewrap instead will report the cause. */
        close_fd(&template->fd);
        return;
    }
    char text[ANSWER_MAX_BYTES] = "";
    if (!send_message(template->fd, setup_message(all, machine, plan), NULL, 0) ||
        !is_readable(template->fd, TEMPLATE_START_TIMEOUT_MS) || !read_answer(template->fd, text)) {
        kill(-*child, SIGKILL);
        give_up(template, plan, pread(log_fd, text, sizeof text - 1, 0) > 0 ? text : "it did not start in time");
        return;
    }
    scoped_json json_t *answer = json_loads(text, 0, NULL);
    if (json_array_size(value_get(answer, "missing")))
        log_warn("preload_failed", "{sssO}", "namespace", plan->namespace, "modules", value_get(answer, "missing"));
}

static bool send_fork_request(const struct template *template, const struct local_plan *plan,
                              const struct launch *guest, int report_fd) {
    int fds[1 + CONTROLLER_COUNT + LAUNCH_MAX_FDS] = {report_fd};
    size_t count = 1;
    for (int i = 0; i < CONTROLLER_COUNT; i++)
        if (guest->cgroup->join_fds[i] >= 0)
            fds[count++] = guest->cgroup->join_fds[i];
    json_t *request = value_pack("{sosIsi}", "argv", text_list_value(&guest->arguments), "disk_bytes",
                                 (json_int_t)plan->quota.disk_bytes, "joins", (int)count - 1);
    for (int i = 0; i < guest->fd_count; i++)
        fds[count++] = guest->fds[i];
    return send_message(template->fd, request, fds, count);
}

pid_t templates_fork(struct templates *all, const struct local_machine *machine, const struct local_plan *plan,
                     const struct launch *guest, pid_t *child) {
    struct template *template = guest->failure ? NULL : find(all, plan);
    int theirs = -1;
    scoped_fd int report_fd = template ? open_pair(&theirs) : -1;
    if (report_fd < 0)
        return -1;
    pthread_mutex_lock(&template->lock);
    if (clock_steady_ms() - template->started_ms > TEMPLATE_MAX_AGE_MS) {
        close_fd(&template->fd);
        template->failed = false;
    }
    bool sent = template->fd >= 0 && send_fork_request(template, plan, guest, theirs);
    if (!sent && !template->failed) {
        close_fd(&template->fd);
        start(all, template, machine, plan, child);
        sent = template->fd >= 0 && send_fork_request(template, plan, guest, theirs);
    }
    pthread_mutex_unlock(&template->lock);
    close_fd(&theirs);

    bool late = sent && !is_readable(report_fd, FORK_TIMEOUT_MS);
    /* A late fork now fails to report and exits, so it never shares the guest's socket with its replacement. */
    shutdown(report_fd, SHUT_RDWR);
    char text[ANSWER_MAX_BYTES];
    pid_t pid = read_answer(report_fd, text);
    if (pid && strcmp(text, "ok") == 0)
        return pid;
    if (pid || late) { /* A fork that died silently may only have hit its own memory limit. */
        pthread_mutex_lock(&template->lock);
        give_up(template, plan, pid ? text : "it does not answer");
        pthread_mutex_unlock(&template->lock);
    }
    return -1;
}
