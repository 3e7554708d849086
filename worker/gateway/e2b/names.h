/* The ids, hosts, tokens and signatures of E2B's API. No I/O.
 *
 * A sandbox's id is the name of its session. It holds the time of creation, so that names sort as E2B's lists do, and
 * the tag of its owner, since requests to a sandbox carry no API key. The tokens are signatures of the id with the
 * owner's secret, so any gateway can check them and none keeps them. */
#pragma once

#include "worker/gateway/keys.h"

#define E2B_ID_PREFIX "e2b"
#define E2B_ID_SIZE 52
#define E2B_TOKEN_SIZE 65
#define E2B_ENVD_PORT 49983
#define E2B_INTERPRETER_PORT 49999

enum e2b_token { E2B_ACCESS_TOKEN, E2B_TRAFFIC_TOKEN };

void e2b_id_make(char out[E2B_ID_SIZE], const struct identity *owner, bool is_public, int64_t now_ms);
bool e2b_id_is_valid(const char *text);
/* Each takes a valid id. */
bool e2b_id_is_public(const char *id); /* Whether its creator allowed traffic to its ports without a token. */
/* NULL if no key has its tag. `anyone` is the owner if there are no keys. */
const struct identity *e2b_id_owner(const char *id, const struct keys *keys, const struct identity *anyone);

int e2b_port_read(const char *text, size_t len); /* 0 unless it is a number from 1 to 65535. */
/* Reads PORT-ID.DOMAIN. Returns DOMAIN, or NULL if the host has another form. */
const char *e2b_host_read(const char *host, int *port, char id[E2B_ID_SIZE]);

void e2b_token_make(char out[E2B_TOKEN_SIZE], enum e2b_token kind, const struct identity *owner, const char *id);
bool e2b_token_matches(const char *token, enum e2b_token kind, const struct identity *owner,
                       const char *id); /* token may be NULL. */

/* The query of a signed URL. An absent parameter is NULL. */
struct e2b_signed {
    const char *operation; /* read or write */
    char *path, *user, *expiration, *signature;
};

bool e2b_signature_matches(const struct e2b_signed *url, const struct identity *owner, const char *id);
