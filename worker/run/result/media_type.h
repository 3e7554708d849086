/* Gives each artifact its media type, from its file name or from what its kernel stated. */
#pragma once

#include <stdbool.h>

#define MEDIA_TYPE_BYTES "application/octet-stream"

const char *media_type_of(const char *path); /* By its extension. */
bool media_type_is_valid(const char *text);  /* type/subtype, and so safe in a header. */
