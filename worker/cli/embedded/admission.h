/* Keeps everyone but its owner out of an embedded stack's loopback ports: the broker's, and that of a gateway with no
 * keys. librdkafka's broker opens its own listener and has neither authentication nor a hook for new connections. So
 * this module defines accept() and accept4() for the whole program, and closes a stranger's connection before the
 * library that asked for it has read a byte. Until admission_restrict() is called, they behave as the C library's do.
 */
#pragma once

#include "common/base/settings.h"

/* From now on, this process accepts TCP connections only from its own user and, if the settings let sandboxes have a
 * network, not from them. Call it once, before anything listens. It fails if the check cannot work. */
int admission_restrict(const struct settings *settings, struct error *err);
