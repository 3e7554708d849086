#include "worker/sandbox/bwrap/checks.h"

#include "worker/sandbox/bwrap/start.h"

static void check_writable(const struct findings *findings, const struct local_machine *machine, const char *image,
                           const struct settings *settings) {
    struct error err;
    if (bwrap_try_writable(machine, image, settings->changes_dir, &err) == 0)
        findings_add(findings, "bwrap.writable", VERDICT_OK, NULL, "an overlay keeps changes in %s",
                     settings->changes_dir);
    else
        findings_add(findings, "bwrap.writable", settings->defaults.writable ? VERDICT_FAIL : VERDICT_WARN,
                     "jobs that ask for it are rejected. Run the worker as root, with a root directory as --image and "
                     "--changes-dir on a local disk; or use --backend docker",
                     "%s", err.message);
}

static void check_limits(const struct findings *findings, struct machine_limit tightest, int64_t max_sandboxes) {
    bool fits = tightest.sandboxes >= max_sandboxes;
    findings_add(findings, "bwrap.limits", fits ? VERDICT_OK : VERDICT_WARN,
                 fits ? NULL : "raise that limit, or lower --max-sandboxes",
                 "%s allows about %lld sandboxes, and --max-sandboxes is %lld", tightest.name,
                 (long long)tightest.sandboxes, (long long)max_sandboxes);
}

/* Tries the host's own files first, to tell a problem of the machine from one of the image. */
bool bwrap_check(struct site *site, const char *image, const struct findings *findings) {
    __attribute__((cleanup(local_machine_free))) struct local_machine machine = {0}, with_image = {0};
    struct error err;
    if (bwrap_machine_find(&machine, HOST_IMAGE, &err) < 0) {
        findings_add(findings, "bwrap.namespaces", VERDICT_FAIL,
                     machine.program
                         ? "sysctl user.max_user_namespaces must be over 0, and AppArmor and any container's "
                           "seccomp profile must allow user namespaces; or use --backend docker"
                         : "install the package bubblewrap",
                     "%s", err.message);
        return false;
    }
    findings_add(findings, "bwrap.namespaces", VERDICT_OK, NULL, "%s makes user namespaces", machine.program);
    local_machine_check_cgroups(&machine, findings, "bwrap.cgroups", "memory is limited only for each process");
    check_limits(findings, machine.tightest, site->context->settings->max_sandboxes);
    bool usable = bwrap_machine_find(&with_image, image, &err) == 0;
    findings_add(findings, "bwrap.image", usable ? VERDICT_OK : VERDICT_FAIL,
                 usable ? NULL : "set --image to a readable root directory, or leave it out for the host's /usr", "%s",
                 usable ? image : err.message);
    const struct settings *settings = site->context->settings;
    if (usable && (settings->caps.writable || settings->defaults.writable))
        check_writable(findings, &machine, image, settings);
    return usable;
}
