/* HTTP's headers, for the proxies in either direction. A list of them is a buffer of names and values in turn, each
 * with its NUL. No I/O. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "common/base/buffer.h"

#define FOR_HEADERS(list, name, value)                                                                                 \
    for (const char *name = (list)->data, *value; /* NOLINT(bugprone-macro-parentheses) */                             \
         (list)->len && (name) < (list)->data + (list)->len && ((value) = (name) + strlen(name) + 1);                  \
         (name) = (value) + strlen(value) + 1)

struct piece {
    const char *data;
    size_t len;
};

bool http_is_token(const char *text);       /* A method, or a header's name. */
bool http_is_field_value(const char *text); /* No control character but the tab. */

void headers_add(struct buffer *list, const char *name, const char *value);
const char *headers_find(const struct buffer *headers, const char *name); /* The first, or NULL. */
bool headers_has_token(const struct buffer *headers, const char *name, const char *token);

bool header_is_among(const char *name, const char *const *patterns); /* Globs in any case, then NULL. */
/* `connection` is the Connection header, which may name more of them, or NULL. */
bool header_is_hop_by_hop(const char *name, const char *connection);
/* Appends the items of a value such as "a, b=1" that have neither name. */
void header_append_without(struct buffer *out, const char *list, char separator, const char *name, const char *other);
