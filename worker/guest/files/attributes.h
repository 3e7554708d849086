/* Reads and sets a file's extended attributes, as a map of texts. Only those of common/wire/attributes.h count. */
#pragma once

#include "common/base/value.h"

/* NULL if it has none. It leaves out any that is not text, or that would pass the limits. */
json_t *attributes_read(int parent_fd, const char *name);
int attributes_set(int fd, const char *name, const char *value); /* Fails with errno. */
int attributes_set_all(int fd, json_t *attributes);              /* Likewise. Takes NULL too. */
