/* The guest's entry point. The guest is the static program inside each sandbox: `serve` runs jobs for a worker,
 * `attach` connects a worker to it, and `template` starts the Python process from which sandboxes are forked.
 * `stage` and `describe` prepare a pod. */
#include <stdio.h>
#include <unistd.h>

#include "worker/guest/kernels/template.h"
#include "worker/guest/process/gvisor.h"
#include "worker/guest/process/root.h"
#include "worker/guest/server/attach.h"
#include "worker/guest/server/serve.h"
#include "worker/guest/staging.h"

enum { EXIT_NO_GUEST = 3 };

static int run(struct config *config, struct error *err) {
    static int (*const modes[])(const struct config *, struct error *) = {[MODE_SERVE] = serve,
                                                                          [MODE_ATTACH] = attach,
                                                                          [MODE_TEMPLATE] = template_become,
                                                                          [MODE_STAGE] = staging_stage,
                                                                          [MODE_DESCRIBE] = staging_describe};
    if (config->defaults_from && staging_take_defaults(config, err) < 0)
        return -1;
    if (config->gvisor && gvisor_set_up(config, err) < 0)
        return -1;
    if (config->mode == MODE_SERVE && config->writable && getpid() != 1 && root_become_init(err) < 0)
        return -1;
    return modes[config->mode](config, err);
}

int main(int argc, char **argv) {
    struct config config;
    struct error err;
    if (config_read(&config, argc, argv, &err) == 0 && run(&config, &err) == 0)
        return 0;
    (void)fprintf(stderr, "guest: %s\n", err.message);
    return err.kind == ERROR_GONE ? EXIT_NO_GUEST : 1;
}
