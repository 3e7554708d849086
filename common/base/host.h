/* Hosts, and the patterns of `hosts` and --allowed-hosts that cover them. Every spelling of a host has one normal form,
 * and what a resolver could read in another way is refused, so hosts are compared as plain text. No name is looked up.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/base/text_list.h"

#define HOST_NAME_MAX_BYTES 253
#define HOST_TEXT_SIZE (HOST_NAME_MAX_BYTES + sizeof ":65535")
#define HOSTS_MAX_COUNT 256 /* In a sandbox's option. */
#define HOST_PATTERN_FORMS "a name, *.suffix, * or an IP address (IPv6 in brackets), with or without :PORT"

struct host {
    char name[HOST_NAME_MAX_BYTES + 1]; /* In lower case, with no last dot. An IPv6 address has its brackets. */
    int port;                           /* 0 if none was given, which in a pattern means 80 and 443. */
    bool is_address;
};

/* NAME or NAME:PORT. False if it is neither. */
bool host_parse(struct host *host, const char *text, size_t len);
bool host_parse_pattern(struct host *pattern, const char *text, size_t len); /* The name may be `*.suffix` or `*`. */
void host_format(char out[HOST_TEXT_SIZE], const struct host *host);

/* Whether the patterns cover all that `wanted`, a host or another pattern, stands for. */
bool hosts_cover(const struct text_list *patterns, const struct host *wanted);
/* The same, but wildcards do not count. */
bool hosts_name(const struct text_list *patterns, const struct host *wanted);
