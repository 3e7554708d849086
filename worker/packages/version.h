/* Parses and orders PEP 440 versions, for specifiers and for the resolver's choice of the newest wheel. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define VERSION_MAX_BYTES 127
#define VERSION_MAX_PARTS 16

struct version {
    char text[VERSION_MAX_BYTES + 1]; /* As written, in lower case. */
    int64_t epoch, release[VERSION_MAX_PARTS];
    size_t parts;
    char pre_kind;          /* 'a', 'b', 'c' for rc, or 0. */
    int64_t pre, post, dev; /* -1 if absent. */
    size_t local_at;        /* Where in `text` its label begins, or 0. */
};

/* Also false past those limits, or for a number of over 18 digits. */
bool version_parse(struct version *version, const char *text, size_t len);
int version_compare(const struct version *a, const struct version *b);
bool version_is_prerelease(const struct version *version);
