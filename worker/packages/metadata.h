/* Extracts and parses a wheel's METADATA file, from which the resolver learns its requirements and extras. */
#pragma once

#include "worker/packages/requirement.h"

#define METADATA_MAX_BYTES ((size_t)4 << 20)
#define METADATA_MAX_REQUIREMENTS 2000

struct metadata {
    char *name;                      /* Normalised. */
    char *version, *requires_python; /* The latter may be NULL. */
    struct text_list extras;         /* Normalised. */
    struct requirements requires;
};

/* From the text of a METADATA file. Call metadata_clear() afterwards, whatever it returns. */
int metadata_parse(struct metadata *metadata, const char *text, struct error *err);
void metadata_clear(struct metadata *metadata);
/* Appends the METADATA file of that project's wheel. ERROR_INVALID if the wheel has none. Blocks. */
int metadata_extract(int wheel_fd, const char *name, struct buffer *out, struct error *err);
