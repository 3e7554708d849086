/* Validates and normalises the names of projects and extras, so that different spellings of one name compare equal. */
#pragma once

#include <stddef.h>

size_t name_length(const char *text);               /* Of the valid name that text begins with; 0 if none. */
char *name_normalise(const char *text, size_t len); /* As PEP 503 does. */
