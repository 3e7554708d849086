/* The Bubblewrap backend, whose sandboxes are namespaces on the worker's own machine. local/site.c has most of its
 * calls, and start.c does the work of starting a sandbox. */
#include <errno.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/sandbox/bwrap/checks.h"
#include "worker/sandbox/bwrap/templates.h"
#include "worker/sandbox/local/site.h"
#include "worker/sandbox/local/stream.h"

static int examine(struct local_machine *machine, const struct local_plan *plan, struct error *err) {
    return bwrap_machine_find(machine, plan->image, err);
}

static int start(const struct local_site *local, const struct local_plan *plan, pid_t children[2], struct error *err) {
    bool may_fork = !plan->writable && !plan->proof && !plan->has_own_environment;
    if (bwrap_start(&local->machine, plan, may_fork ? local->templates : NULL, children, err) == 0)
        return 0;
    if (strstr(err->message, strerror(EAGAIN))) /* Bubblewrap and fork() report a process limit only as EAGAIN. */
        error_wrap(err, "a limit on processes is reached (kernel.pid_max, ulimit -u, or a cgroup's pids.max)");
    return -1;
}

static void close_templates(void *templates) {
    templates_close(templates);
}

static struct site *bwrap_open(struct backend_context *context, const char *address, struct error *err) {
    static const struct local_steps steps = {
        .examine = examine, .start = start, .close_templates = close_templates, .without_cgroups = "rlimits"};
    struct local_site *local = local_site_open(&bwrap_backend, &steps, context, address, err);
    if (local && context->settings->templates)
        local->templates = templates_open(&context->settings->preload);
    return (struct site *)local;
}

static struct stream *bwrap_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                                    void *arg) {
    scoped_text char *folder = local_site_folder(site, ref->id);
    return local_stream_open(site->context, folder, hooks, arg);
}

const struct backend bwrap_backend = {
    .name = "bwrap",
    LOCAL_SITE_CALLS,
    .open = bwrap_open,
    .connect = bwrap_connect,
    .check = bwrap_check,
    .remedy = "set --run-dir to a short path that only this user may write to, and check the limits",
};
