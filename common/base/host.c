#include "common/base/host.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define LABEL_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyz-_"
#define LABEL_MAX_BYTES 63

static bool read_port(const char *text, int *port) {
    size_t digits = strspn(text, DIGITS);
    *port = digits <= 5 && !text[digits] && *text != '0' ? (int)strtol(text, NULL, 10) : 0;
    return *port >= 1 && *port <= UINT16_MAX;
}

/* Resolvers and URL parsers treat a name whose last label is a number as an address, as in 127.1 or 0x7f000001. */
static bool is_number(const char *label) {
    return strncmp(label, "0x", 2) == 0 ? !label[2 + strspn(label + 2, DIGITS "abcdef")]
                                        : !label[strspn(label, DIGITS)];
}

static bool is_name(const char *label) {
    for (size_t len; (len = strspn(label, LABEL_CHARACTERS)) && len <= LABEL_MAX_BYTES; label += len + 1)
        if (label[len] != '.')
            return !label[len] && !is_number(label);
    return false;
}

static bool read_ipv6(struct host *host, char *text, size_t len) {
    struct in6_addr address;
    char normal[INET6_ADDRSTRLEN];
    if (text[len - 1] != ']')
        return false;
    text[len - 1] = '\0';
    if (inet_pton(AF_INET6, text + 1, &address) != 1 || !inet_ntop(AF_INET6, &address, normal, sizeof normal))
        return false;
    (void)snprintf(host->name, sizeof host->name, "[%s]", normal);
    return host->is_address = true;
}

bool host_parse_pattern(struct host *pattern, const char *text, size_t len) {
    char lower[HOST_TEXT_SIZE + 1] = "";
    *pattern = (struct host){0};
    if (!len || len >= sizeof lower || memchr(text, '\0', len))
        return false;
    for (size_t i = 0; i < len; i++)
        lower[i] = (char)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i]);
    char *colon = lower[len - 1] == ']' ? NULL : strrchr(lower, ':');
    if (colon && !read_port(colon + 1, &pattern->port))
        return false;
    len = colon ? (size_t)(colon - lower) : len;
    lower[len] = '\0';
    if (*lower == '[')
        return read_ipv6(pattern, lower, len);
    pattern->is_address = inet_pton(AF_INET, lower, &(struct in_addr){0}) == 1;
    if (len && lower[len - 1] == '.')
        lower[--len] = '\0';
    if (len > HOST_NAME_MAX_BYTES)
        return false;
    memcpy(pattern->name, lower, len);
    return pattern->is_address || strcmp(lower, "*") == 0 || is_name(strncmp(lower, "*.", 2) == 0 ? lower + 2 : lower);
}

bool host_parse(struct host *host, const char *text, size_t len) {
    return host_parse_pattern(host, text, len) && *host->name != '*';
}

void host_format(char out[HOST_TEXT_SIZE], const struct host *host) {
    if (host->port)
        (void)snprintf(out, HOST_TEXT_SIZE, "%s:%d", host->name, host->port);
    else
        (void)snprintf(out, HOST_TEXT_SIZE, "%s", host->name);
}

/* A suffix begins with its dot, so it matches whole labels. It is never a number, so it matches no address. */
static bool wildcard_covers(const char *pattern, const char *name) {
    size_t suffix_len = strlen(pattern) - 1, len = strlen(name);
    return *pattern == '*' && len > suffix_len && strcmp(name + len - suffix_len, pattern + 1) == 0;
}

static bool covers_port(const struct text_list *patterns, const char *name, int port, bool by_wildcard) {
    for (size_t i = 0; i < patterns->count; i++) {
        struct host pattern;
        if (host_parse_pattern(&pattern, patterns->items[i], strlen(patterns->items[i])) &&
            (pattern.port ? pattern.port == port : port == 80 || port == 443) &&
            (strcmp(pattern.name, name) == 0 || (by_wildcard && wildcard_covers(pattern.name, name))))
            return true;
    }
    return false;
}

static bool covers(const struct text_list *patterns, const struct host *wanted, bool by_wildcard) {
    if (wanted->port)
        return covers_port(patterns, wanted->name, wanted->port, by_wildcard);
    return covers_port(patterns, wanted->name, 80, by_wildcard) &&
           covers_port(patterns, wanted->name, 443, by_wildcard);
}

bool hosts_cover(const struct text_list *patterns, const struct host *wanted) {
    return covers(patterns, wanted, true);
}

bool hosts_name(const struct text_list *patterns, const struct host *wanted) {
    return covers(patterns, wanted, false);
}
