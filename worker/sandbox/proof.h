/* Admission by proof, on the worker's side. Where code is root or the guest is on a network or under gVisor, a peer's
 * user says nothing, so worker and guest prove that they hold the sandbox's keys, and encrypt all that follows
 * (common/wire/secure.h). * A sandbox's id says whether it wants proof. So a worker knows it for any sandbox that it
 * can list, and nothing that the peer sends can make it skip the proof. Loop thread only. */
#pragma once

#include "worker/sandbox/backend.h"

/* Adds the mark to a new id, of at most `size` bytes with its NUL, if a sandbox with those options needs it. */
void proof_mark_id(char *id, size_t size, const struct settings *settings, const json_t *options);
bool proof_is_wanted(const char *id);
/* NAME=VALUE for the guest's environment, to be freed; or NULL if it wants no proof. */
char *proof_variable(const struct sandbox_spec *spec);
/* The backend's connect(), with the handshake and the cipher around the stream if the sandbox wants them. `secret` is
 * the namespace's. A peer that fails the proof ends the stream with ERROR_INVALID. */
struct stream *proof_connect(struct site *site, const struct sandbox_ref *ref, const char *secret,
                             const struct stream_hooks *hooks, void *arg);
