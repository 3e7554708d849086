/* The servers of --upstreams-file, which code reaches at http://NAME.internal/ and to which the worker adds the
 * operator's secret headers. No error quotes a header's value or a URL. */
#pragma once

#include <openssl/types.h>

#include "common/base/buffer.h"
#include "common/base/host.h"

#define UPSTREAM_SUFFIX ".internal"
#define UPSTREAMS_MAX_BYTES 262144

struct upstream {
    struct host host;      /* NAME.internal:80 */
    char *origin;          /* https://AUTHORITY, or on loopback http://AUTHORITY */
    const char *authority; /* The end of `origin`. It has a port only if that is not the scheme's own. */
    char *path;            /* Comes before each request's own. It has no last slash, so it may be empty. */
    struct host server;    /* The URL's, with its port. */
    bool is_plain;
    char *ca_file;           /* Or NULL. */
    X509_STORE *authorities; /* Those of ca_file, which upstreams_read() loads once. */
    struct buffer headers;   /* See common/net/http/headers.h. */
};

struct upstreams {
    struct upstream *items;
    size_t count;
};

/* Call upstreams_clear() whatever either returns. A NULL path gives none. */
int upstreams_read(struct upstreams *all, const char *path, struct error *err);
int upstreams_parse(struct upstreams *all, const char *json, size_t len, struct error *err);
const struct upstream *upstreams_find(const struct upstreams *all, const char *host_name); /* Or NULL. */
void upstreams_clear(struct upstreams *all);
