#include "worker/guest/process/platform.h"

#include <unistd.h>

bool platform_is_gvisor(void) {
    static int known = -1;
    if (known < 0)
        known = access("/proc/sentry-meminfo", F_OK) == 0;
    return known;
}
