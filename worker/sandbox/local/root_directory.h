/* Facts about an image that is a root directory on this machine, or the host's own /usr, and the files that a backend
 * adds to it. Each call blocks; any thread. */
#pragma once

#include <dirent.h>
#include <stdbool.h>

#include "common/base/error.h"

/* Those of a default sandbox, whose user is SANDBOX_UID. */
#define SANDBOX_PASSWD "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/tmp/.sandfleet/home:/bin/sh\n"
#define SANDBOX_GROUP "root:x:0:\nnogroup:x:65534:\n"

/* What a sandbox sees of the host: /usr, the old names of its parts, and the pieces of /etc that programs in /usr
 * need. They are paths below the root, and NULL ends the list. */
extern const char *const root_directory_host_parts[];
#define HOST_CERTIFICATES "/etc/ssl/certs" /* A sandbox with a network or `hosts` sees these too. */

DIR *root_directory_open(const char *image, struct error *err); /* ERROR_INVALID if it cannot be one. */
/* Whether a sandbox has its own of that entry at the top, or its own version of it. */
bool root_directory_is_replaced(const char *name);
/* Whether /mnt/data can be a link to the workspace, as it can unless the image keeps files of its own there. */
bool root_directory_has_room_for_alias(const char *image);
/* A directory has no digest. This hashes the times and sizes of its top entries and of those that installing software
 * changes, which are equal wherever the same archive is unpacked. */
void root_directory_identify(const char *image, char id[65]);
