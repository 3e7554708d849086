/* Reads the process's environment variables. An empty one counts as unset, as it does for most programs. */
#pragma once

const char *env_get(const char *name); /* NULL if it is unset or empty. */
const char *env_temp_folder(void);     /* TMPDIR, or else /tmp. */
