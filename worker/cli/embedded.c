#include "worker/cli/embedded.h"

#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/base/memory.h"
#include "common/net/kafka/kafka.h"
#include "worker/cli/command.h"
#include "worker/cli/embedded/stack.h"
#include "worker/offload/fetch.h"
#include "worker/offload/files.h"
#include "worker/sandbox/sandboxes.h"

/* A process has at most one stack. It is a global because the signal handler must reach it. */
static struct {
    pid_t pid;
    int socket, failure_status;
    atomic_bool stopping;
    bool watched;
    pthread_t watcher;
} child;

void embedded_set_failure_status(int status) {
    child.failure_status = status;
}

/* Safe in a signal handler. */
static void stop_child(void) {
    child.stopping = true;
    shutdown(child.socket, SHUT_WR);
    while (waitpid(child.pid, NULL, 0) < 0 && errno == EINTR) {
    }
}

static void on_fatal_signal(int number) {
    stop_child();
    (void)raise(number);
}

static void catch_fatal_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        /* The default action is back at once, so a second signal does not wait. */
        struct sigaction action = {.sa_handler = on_fatal_signal, .sa_flags = (int)(SA_RESETHAND | SA_NODEFER)}, old;
        if (sigaction(numbers[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(numbers[i], &action, NULL);
    }
}

static int receive(struct stack_report *report, struct error *err) {
    ssize_t len;
    while ((len = recv(child.socket, report, sizeof *report, 0)) < 0 && errno == EINTR) {
    }
    if (len != (ssize_t)sizeof *report)
        return error_set(err, ERROR_SYSTEM, "its process has ended");
    *err = report->failure;
    return err->kind ? -1 : 0;
}

/* A thread that ends the command if the stack dies, since the main thread may be blocked anywhere. */
static void *watch(void *unused) {
    struct stack_report report;
    struct error err;
    receive(&report, &err);
    if (child.stopping)
        return NULL;
    uv_tty_reset_mode(); /* `shell` may have the terminal in raw mode. */
    command_say("the embedded stack failed: %s", err.message);
    stop_child();
    _exit(child.failure_status);
}

/* If the user named an image, its form decides the backend, so that the job never silently runs on another image. */
void embedded_choose_backend(struct settings *settings) {
    struct error why;
    if (settings->backend_stated)
        return;
    if (settings->image_stated ? settings->image[0] == '/' : !sandboxes_docker_is_ready(settings->image, &why))
        text_replace(&settings->backend, "bwrap");
}

/* The -X options are meant for real brokers, so the stack ignores them. A misspelt one is still an error. */
static int drop_kafka_options(struct settings *settings, struct error *err) {
    rd_kafka_conf_t *conf = kafka_configure(settings, RD_KAFKA_PRODUCER, err);
    if (!conf)
        return -1;
    size_t len = 0;
    bool names_brokers = rd_kafka_conf_get(conf, "metadata.broker.list", NULL, &len) == RD_KAFKA_CONF_OK && len > 1;
    rd_kafka_conf_destroy(conf);
    text_list_free(&settings->kafka_options);
    return names_brokers ? error_set(err, ERROR_INVALID, "name the brokers with --brokers, not with -X") : 0;
}

/* The store makes its folders as the umask allows, which usually lets every user read the artifacts. A folder that is
 * there already keeps its mode, since it may be a fleet's, unless it is in the user's own cache. */
static int make_store_private(const struct settings *settings, struct error *err) {
    scoped_text char *url_path = url_file_path(settings->store);
    scoped_text char *usual = settings_cache_path("store");
    if (!url_path && (!*settings->store || strstr(settings->store, "://")))
        return 0;
    scoped_text char *folder =
        text_format("%s/%s", url_path ? url_path : settings->store, settings->namespaces.items[0]);
    if (files_make_folder(folder, 0700, err) < 0)
        return error_wrap(err, "--store");
    if (strcmp(settings->store, usual) == 0 && chmod(folder, 0700) < 0)
        return error_errno(err, "--store: keep other users out of %s", folder);
    return 0;
}

static int spawn(struct settings *settings, struct error *err) {
    assert(!child.pid);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "socketpair");
    scoped_fd int ours = ends[0];
    scoped_fd int theirs = ends[1];
    pid_t pid = fork();
    if (pid < 0)
        return error_errno(err, "fork");
    if (pid == 0) {
        close_fd(&ours);
        exit(stack_serve(settings, theirs));
    }
    child.pid = pid;
    child.socket = take_fd(&ours);
    return 0;
}

int embedded_start(struct settings *settings, struct error *err) {
    if (settings->brokers)
        return 0;
    if (drop_kafka_options(settings, err) < 0)
        return -1;
    embedded_choose_backend(settings);
    settings->embedded = true;
    settings->caps.writable |= !settings->writable_cap_stated;
    /* Keep no headroom by default: a small machine would then run no job, and there is no other worker to take it. */
    if (!settings->headroom_stated)
        settings->memory_headroom_mb = 0;
    if (make_store_private(settings, err) < 0 || spawn(settings, err) < 0)
        return error_wrap(err, "start the embedded stack");
    catch_fatal_signals();
    struct stack_report report;
    if (receive(&report, err) < 0)
        return error_wrap(err, "start the embedded stack");
    text_replace(&settings->brokers, report.brokers);
    text_replace(&settings->redis, report.redis);
    child.watched = pthread_create(&child.watcher, NULL, watch, NULL) == 0;
    return child.watched ? 0 : error_set(err, ERROR_SYSTEM, "cannot start a thread");
}

void embedded_stop(void) {
    if (!child.pid)
        return;
    stop_child();
    shutdown(child.socket, SHUT_RD);
    if (child.watched)
        pthread_join(child.watcher, NULL);
    child.watched = false;
}
