/* Writes the heads of the plain HTTP that crosses the proxy. Each is made anew from what was parsed, so the server sees
 * one request, for the host that was checked, and an upstream's secrets go only to that upstream. No I/O. */
#pragma once

#include "common/net/http/http1.h"
#include "worker/egress/upstreams.h"

/* Where a request goes. */
struct destination {
    struct host host;
    const struct upstream *upstream; /* Or NULL. */
};

bool heads_ask_for_websocket(const struct http1 *request);
/* Whether no server could take a part of the path for `..`, however often it decodes it. */
bool heads_path_stays_below(const char *path);

/* `path` is what follows the host in the request's URL. */
void heads_write_request(struct buffer *out, const struct http1 *request, const char *path,
                         const struct destination *destination);
void heads_write_response(struct buffer *out, const struct http1 *response, bool chunked,
                          const struct destination *destination);
/* A whole response of the proxy's own. The reason is in the status line too, which is all that most clients show. */
void heads_write_refusal(struct buffer *out, int status, const char *reason, bool with_body);
