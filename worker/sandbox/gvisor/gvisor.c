/* The gVisor backend, whose sandboxes each have a kernel of their own: a process of runsc on the worker's machine.
 * local/site.c has most of its calls, and start.c does the work of starting a sandbox. */
#include "common/base/memory.h"
#include "worker/sandbox/gvisor/checks.h"
#include "worker/sandbox/gvisor/inbox.h"
#include "worker/sandbox/gvisor/snapshots.h"
#include "worker/sandbox/gvisor/start.h"
#include "worker/sandbox/gvisor/templates.h"
#include "worker/sandbox/local/site.h"

static int examine(struct local_machine *machine, const struct local_plan *plan, struct error *err) {
    return gvisor_machine_find(machine, plan->run_dir, err) < 0 ? -1 : gvisor_try(machine, *plan, err);
}

/* runsc leaves the sandbox to run by itself, so there is no child to reap. */
// NOLINTNEXTLINE(readability-non-const-parameter)
static int start(const struct local_site *local, const struct local_plan *plan, pid_t children[2], struct error *err) {
    if (local->templates)
        return gvisor_templates_start(local->templates, &local->machine, plan, err);
    return gvisor_start(&local->machine, plan, err);
}

static struct site *gvisor_open(struct backend_context *context, const char *address, struct error *err) {
    static const struct local_steps steps = {.examine = examine,
                                             .start = start,
                                             .take_snapshot = gvisor_snapshot_take,
                                             .close_templates = gvisor_templates_close,
                                             .folder = "gvisor",
                                             .without_cgroups = "guest"};
    struct local_site *local = local_site_open(&gvisor_backend, &steps, context, address, err);
    if (local && context->settings->templates)
        local->templates = gvisor_templates_open(&context->settings->preload);
    return (struct site *)local;
}

static struct stream *gvisor_connect(struct site *site, const struct sandbox_ref *ref, const struct stream_hooks *hooks,
                                     void *arg) {
    scoped_text char *folder = local_site_folder(site, ref->id);
    return inbox_stream_open(site->context, folder, hooks, arg);
}

const struct backend gvisor_backend = {
    .name = "gvisor",
    LOCAL_SITE_CALLS,
    .open = gvisor_open,
    .connect = gvisor_connect,
    .snapshot = local_site_snapshot,
    .check = gvisor_check,
    .remedy = "set --run-dir to a path that only root may write to, and check the limits",
};
