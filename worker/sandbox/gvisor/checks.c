#include "worker/sandbox/gvisor/checks.h"

#include "common/base/memory.h"
#include "worker/sandbox/gvisor/start.h"
#include "worker/sandbox/local/site.h"

static void check_writable(const struct findings *findings, const struct local_machine *machine, struct local_plan plan,
                           const struct settings *settings) {
    struct error err;
    plan.writable = true;
    if (gvisor_try(machine, plan, &err) == 0)
        findings_add(findings, "gvisor.writable", VERDICT_OK, NULL, "changes are kept in %s", plan.changes_dir);
    else
        findings_add(findings, "gvisor.writable", settings->defaults.writable ? VERDICT_FAIL : VERDICT_WARN,
                     "jobs that ask for it are rejected. Give a root directory as --image, and a --changes-dir on a "
                     "local disk",
                     "%s", err.message);
}

/* Tries the host's own files first, to tell a problem of the machine from one of the image. */
bool gvisor_check(struct site *site, const char *image, const struct findings *findings) {
    const struct local_site *local = (struct local_site *)site;
    __attribute__((cleanup(local_machine_free))) struct local_machine machine = {0};
    struct local_plan plan = {.image = HOST_IMAGE, .run_dir = local->run_dir, .changes_dir = local->changes_dir};
    struct error err;
    scoped_text char *identity = local_site_make_folders(local, &err);
    if (!identity || gvisor_machine_find(&machine, local->run_dir, &err) < 0 || gvisor_try(&machine, plan, &err) < 0) {
        findings_add(findings, "gvisor.runsc", VERDICT_FAIL,
                     identity ? "install runsc 20240729 or later and run the worker as root; or use --backend bwrap"
                              : "set --run-dir to a folder that only this user may write to",
                     "%s", err.message);
        return false;
    }
    findings_add(findings, "gvisor.runsc", VERDICT_OK, NULL, "%s is version %s", machine.program, machine.version);
    local_machine_check_cgroups(&machine, findings, "gvisor.cgroups", "only the guest limits memory and processes");
    plan.image = (char *)image;
    bool usable = gvisor_try(&machine, plan, &err) == 0;
    findings_add(findings, "gvisor.image", usable ? VERDICT_OK : VERDICT_FAIL,
                 usable ? NULL : "set --image to a root directory, or leave it out for the host's /usr", "%s",
                 usable ? image : err.message);
    const struct settings *settings = site->context->settings;
    if (usable && (settings->caps.writable || settings->defaults.writable))
        check_writable(findings, &machine, plan, settings);
    return usable;
}
