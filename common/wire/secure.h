/* The handshake and the cipher of a link on which a worker and a guest must prove who they are. It does no I/O: bytes
 * from the peer go in, and plain bytes and bytes for the peer come out. docs/internals/guest.md gives the format.
 *
 * A sandbox has two keys. Both sides know the shared one, which proves the guest. Only workers know the private half
 * of the other, so even code that could read the guest's memory could not open a link to it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"

#define SECURE_KEY_BYTES 32
#define SECURE_RECORD_MAX_BYTES ((size_t)64 << 10)
#define SECURE_KEYS_VARIABLE "SANDFLEET_LINK_KEYS" /* The guest's keys in hexadecimal, in its environment. */

enum secure_side { SECURE_WORKER, SECURE_GUEST };

struct secure_keys {
    uint8_t shared[SECURE_KEY_BYTES];
    uint8_t worker[SECURE_KEY_BYTES]; /* An X25519 key: private on the worker's side, public on the guest's. */
};

/* One side's keys for the sandbox with that id, in the namespace with that secret. */
void secure_derive_keys(struct secure_keys *keys, enum secure_side side, const char *secret, const char *id);

struct secure;

/* Copies keys. Each call appends to `out` what must be sent to the peer, even one that fails. */
struct secure *secure_open(enum secure_side side, const struct secure_keys *keys, struct buffer *out);
/* Bytes that are sent before the handshake has finished are queued until it does. The caller must limit how many. */
void secure_send(struct secure *secure, const void *bytes, size_t len, struct buffer *out);
size_t secure_waiting_bytes(const struct secure *secure);
/* Appends to `plain` what the peer has provably sent. Keeps at most one incomplete record. After a failure
 * (ERROR_INVALID), only secure_close() is of use. */
int secure_receive(struct secure *secure, const void *bytes, size_t len, struct buffer *plain, struct buffer *out,
                   struct error *err);
bool secure_has_keys(const struct secure *secure); /* The peer's greeting was made with the shared key. */
void secure_close(struct secure *secure);          /* Takes secure, or NULL. */
