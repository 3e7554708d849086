/* The wheelhouses and indexes that wheels come from, read from the settings or from pip's configuration. An index's URL
 * may hold a secret in any part, so messages use only a source's label. */
#pragma once

#include "common/base/settings.h"

struct source {
    enum source_kind {
        SOURCE_FOLDER, /* Wheels in it, or in its subfolder for the project. */
        SOURCE_INDEX,  /* A page for each project, below the URL. */
        SOURCE_PAGE,   /* One page for all. */
    } kind;
    char *place;         /* A path, or a URL without its user and password. */
    char *origin;        /* A URL's. Only requests to it carry the authorization. */
    char *authorization; /* A header, or NULL. */
    char *label;
};

struct sources {
    struct source *items;
    size_t count;
    char *ca_file; /* Or NULL. */
};

/* --wheelhouse and --package-index; with neither, what pip would use. Call sources_clear() whatever it returns. */
int sources_read(struct sources *sources, const struct settings *settings, struct error *err);
void sources_clear(struct sources *sources);
