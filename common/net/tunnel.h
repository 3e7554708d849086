/* The encrypted connection on which a gateway passes one forwarded connection to a worker. It carries the frames of
 * common/wire/frame.h inside TLS 1.3, whose pre-shared key is that of a ticket, and each end pings the other. Its owner
 * moves the bytes. Loop thread only.
 *
 * The gateway asks for it with `GET /forward/NAMESPACE/TICKET` and an upgrade to TUNNEL_PROTOCOL. The frames are a
 * channel's, so its windows (common/wire/channel.h) reach from the gateway to the guest:
 *   opened                   from the worker, first, unless it fails
 *   data {data}, credit {bytes}, end
 *   failed {name, message}   from the worker, last. The gateway then closes the connection */
#pragma once

#include <uv.h>

#include "common/base/value.h"

#define TUNNEL_PROTOCOL "sandfleet-tunnel/1"
#define TUNNEL_PATH "/forward/"
#define TICKET_ID_DIGITS 32
#define TICKET_KEY_DIGITS 64
#define TUNNEL_SILENCE_MS 15000

struct tunnel;

/* No hook runs after tunnel_close(). Any hook except `send` may call tunnel_close(). */
struct tunnel_hooks {
    void (*send)(void *arg, const char *bytes, size_t len); /* For the other end. It may run inside any call. */
    void (*secured)(void *arg);                             /* The other end has the key. Frames may now be sent. */
    void (*frame)(void *arg, const json_t *frame);
    /* The last hook to run. The other end is silent, lacks the key or has sent something invalid. */
    void (*broken)(void *arg, const struct error *err);
};

/* Copies key, which is text. Borrows hooks. */
struct tunnel *tunnel_open(uv_loop_t *loop, bool is_worker, const char *key, const struct tunnel_hooks *hooks,
                           void *arg);
void tunnel_receive(struct tunnel *tunnel, const char *bytes, size_t len);
void tunnel_send(struct tunnel *tunnel, json_t *frame); /* Takes frame. */
void tunnel_close(struct tunnel *tunnel);               /* Takes tunnel, or NULL. */
