/* Holds the guest's executable, which the build embeds in the worker, for backends to put in each sandbox. */
#include "common/base/embedded.h"
#include "worker/sandbox/backend.h"

EMBEDDED(guest_program);

const char *backend_guest(size_t *len) {
    *len = EMBEDDED_SIZE(guest_program);
    return guest_program;
}
