#include "common/base/environment.h"

#include <stdlib.h>

const char *env_get(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

const char *env_temp_folder(void) {
    const char *folder = env_get("TMPDIR");
    return folder ? folder : "/tmp";
}
