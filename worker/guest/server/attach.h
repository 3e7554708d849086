/* The `attach` command. On Docker and E2B a worker cannot reach the guest's socket, so it runs this command inside
 * the sandbox and talks to the guest through it. */
#pragma once

#include "worker/guest/config.h"

/* Relays stdin and stdout to the guest's socket until either ends. ERROR_GONE: no guest listens. */
int attach(const struct config *config, struct error *err);
