/* Parses a PEP 508 requirement, such as `pandas[excel] >=2; python_version >= "3.9"`. Requirements come from a job,
 * from the operator's list of allowed packages and from wheels' metadata. */
#pragma once

#include "common/base/settings.h"

#define REQUIREMENT_MAX_BYTES 2048

struct requirement {
    char *text;              /* As written. */
    char *name;              /* Normalised. */
    struct text_list extras; /* Likewise. */
    char *specifier;         /* Valid, and maybe empty. */
    char *marker;            /* Not yet checked; or NULL. */
    bool has_url;            /* NAME @ URL. Nothing is ever fetched from it. */
};

/* ERROR_INVALID says what is wrong, but does not quote the text. Call requirement_clear() whatever it returns. */
int requirement_parse(struct requirement *requirement, const char *text, size_t len, struct error *err);
void requirement_clear(struct requirement *requirement);

struct requirements {
    struct requirement *items;
    size_t count;
};

/* The new one, until the next call; or NULL. */
struct requirement *requirements_add(struct requirements *list, const char *text, size_t len, struct error *err);
void requirements_clear(struct requirements *list);
/* The first of that normalised name, or NULL. */
const struct requirement *requirements_find(const struct requirements *list, const char *name);
