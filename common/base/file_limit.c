#include "common/base/file_limit.h"

#include <sys/resource.h>

static struct rlimit before; /* Zeroes until the limit is raised. */

int64_t file_limit_hard(void) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_max < INT32_MAX ? (int64_t)files.rlim_max : INT32_MAX;
}

int64_t file_limit_raise(void) {
    if (!before.rlim_max && getrlimit(RLIMIT_NOFILE, &before) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){before.rlim_max, before.rlim_max});
    return file_limit_hard();
}

void file_limit_restore(void) {
    if (before.rlim_max)
        setrlimit(RLIMIT_NOFILE, &before);
}
