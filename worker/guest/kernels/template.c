#include "worker/guest/kernels/template.h"

#include "worker/guest/kernels/languages.h"
#include "worker/guest/process/spawn.h"

int template_become(const struct config *config, struct error *err) {
    static struct sandbox sandbox;
    scoped_json json_t *argv = NULL, *env = NULL;
    if (sandbox_open(&sandbox, config, err) < 0)
        return -1;
    sandbox_take_options(&sandbox, NULL);
    if (language_prepare(&languages[0], &sandbox, &argv, &env, err) < 0)
        return -1;
    json_array_append_new(argv, json_string("template"));
    spawn_in_place(argv, env);
    return error_errno(err, "cannot run Python");
}
