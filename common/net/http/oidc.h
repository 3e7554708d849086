/* Gets an access token by OAuth's client credentials grant, and asks for it as librdkafka does. No message quotes a
 * secret, the endpoint's URL or its answer. Any thread, after http_easy_prepare(). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/buffer.h"

struct oidc_client {
    const char *url, *id, *secret;
    const char *scope, *ca_location; /* May be NULL. The second is a file or a folder. */
};

struct oidc_token {
    char *value;
    int64_t expires_ms; /* By the wall clock. */
};

typedef bool abandoned_fn(void *arg);
/* Blocks for a few seconds at most, and for a second at most once `abandoned` is true. Sets token only on success. */
int oidc_get_token(const struct oidc_client *client, abandoned_fn *abandoned, void *arg, struct oidc_token *token,
                   struct error *err);
/* The part of oidc_get_token() that parses the endpoint's answer. No I/O. */
int oidc_read_answer(long status, const struct buffer *body, int64_t now_ms, struct oidc_token *token,
                     struct error *err);
