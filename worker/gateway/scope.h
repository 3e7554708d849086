/* Keeps the users of one namespace apart. No I/O. With an identity that has no user, nothing is changed.
 *
 * On the queue, a user's ids and sessions are USER/NAME, so no name can reach or betray another's. Equal bytes are one
 * object in the store, whoever made them, so a uri goes out with a signature, and is taken only with it. */
#pragma once

#include "common/wire/job.h"
#include "worker/gateway/keys.h"

/* The caller frees each. */
char *scope_id(const struct identity *identity, const char *id); /* One that would be too long is hashed. */
char *scope_session(const struct identity *identity, const char *session);
char *scope_sign_uri(const struct identity *identity, const char *uri);
char *scope_verify_uri(const struct identity *identity, const char *uri); /* NULL unless this user was given it. */

void scope_strip_field(const struct identity *identity, json_t *map, const char *field); /* If it has the prefix. */
/* Rewrites `job` for the queue, given how it reads. ERROR_INVALID for a name that is too long, and ERROR_GONE for a
 * uri that is not this user's. */
int scope_job(const struct identity *identity, json_t *job, const struct job *read, struct error *err);
/* Rewrites a result or an event for the user. `id` is the job's own. */
void scope_reply(const struct identity *identity, json_t *reply, const char *id, bool is_history);
