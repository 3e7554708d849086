/* Decides which headers cross between a client and a server in a sandbox. The server must not learn the gateway's
 * credentials, and must not tell a browser, a cache or a proxy anything about an origin that is not its own. No I/O.
 */
#pragma once

#include "common/net/http/headers.h"
#include "worker/gateway/keys.h"

/* One request on its way to a port. */
struct port_request {
    const char *method, *target; /* The target is a path and a query, in printable ASCII. */
    int port;
    const char *prefix; /* The gateway's path to the port, with no last slash. NULL at the port's own origin. */
    int64_t body_size;  /* -1 for chunks. */
    bool is_websocket;
};

/* Appends the request's head, as a browser inside the sandbox would have sent it. */
void headers_write_request(struct buffer *out, const struct port_request *request, const struct buffer *headers,
                           const struct keys *keys);
/* Appends to `out` the list that the client gets in place of the server's. */
void headers_filter_response(struct buffer *out, const struct port_request *request, const struct buffer *headers);
