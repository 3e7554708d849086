/* The worker's side of forwarded ports. A gateway's request names a ticket in Redis, which says where the connection
 * goes and holds the key of its tunnel. Once the gateway has proved that it has that key, the tunnel is joined to a
 * channel on an observer's link. Credit passes through with the bytes, so none of them waits here. Loop thread only. */
#pragma once

#include "common/net/httpd/httpd.h"
#include "worker/fleet/fleet.h"

struct forwards;

size_t forwards_capacity(void); /* How many connections a worker forwards at once. */

/* Borrows all. */
struct forwards *forwards_open(uv_loop_t *loop, const struct settings *settings, const struct fleet *fleet);
/* For a request whose path begins with TUNNEL_PATH. It sets the exchange's data. */
void forwards_take_request(struct forwards *all, struct exchange *exchange);
void forwards_end_request(struct exchange *exchange); /* Does nothing for one that has no data. */
void forwards_write_metrics(const struct forwards *all, struct buffer *out);
void forwards_close(struct forwards *all); /* Takes it, once its requests have ended. */
