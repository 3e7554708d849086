/* Finds the login for an image's registry in the config.json that `docker login` writes, and encodes it for the
 * engine. The engine keeps no logins itself, so image.c sends one with each pull. It does no I/O. */
#pragma once

#include "common/base/memory.h"

#define LOGIN_CONFIG_MAX_BYTES MIB

/* Returns the X-Registry-Auth header, to be freed, or NULL if there is no login to send. Then `why` is set only if the
 * file is unreadable or names a login that cannot be used, and it quotes nothing of the file. `default_registry` is the
 * engine's IndexServerAddress, which serves the images that name no registry. */
char *docker_login_header(const char *config, size_t len, const char *image, const char *default_registry,
                          struct error *why);
