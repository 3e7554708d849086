/* Applies the operator's settings to a job that is already valid. It rejects what is above a cap or missing from an
 * allowed list, and fills in the default of each sandbox option that the job leaves out. */
#pragma once

#include "common/base/settings.h"
#include "common/wire/job.h"

bool policy_image_is_path(const char *image); /* Whether it names a root directory. */

/* ERROR_INVALID if --image was given and --backend would run something else, as Bubblewrap does with the name of a
 * container image. A worker only warns of that. A command that exists to run that very image must refuse. */
int policy_check_default_image(const struct settings *settings, struct error *err);

/* ERROR_INVALID, naming the field and the limit, if `timeout_s` or a stated sandbox option is not allowed. */
int policy_check(const struct settings *settings, const struct job *job, struct error *err);

/* Every sandbox option of a new session: those stated (a valid job's, or NULL) over the defaults. Equal options are
 * equal values: `cpus` and `idle_timeout_s` are always reals, and `allowed_imports` is sorted, or null for no limit.
 * `writable`, `workdir`, `env` and `hosts` are absent unless they are set. `image` is the one that the backend will
 * really use.
 */
json_t *policy_options(const struct settings *settings, const json_t *stated);
