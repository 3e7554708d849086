#include "common/net/http/headers.h"

#include <ctype.h>
#include <fnmatch.h>

static const char *const hop_by_hop[] = {"Connection",     "Keep-Alive", "Proxy-*", "TE",
                                         "Trailer",        "Upgrade",    "Expect",  "Transfer-Encoding",
                                         "Content-Length", NULL};

bool http_is_token(const char *text) {
    const unsigned char *at = (const unsigned char *)text;
    while (*at && *at < 0x7f && (isalnum(*at) || strchr("!#$%&'*+-.^_`|~", *at)))
        at++;
    return *text && !*at;
}

bool http_is_field_value(const char *text) {
    const unsigned char *at = (const unsigned char *)text;
    while ((*at >= ' ' && *at != 0x7f) || *at == '\t')
        at++;
    return !*at;
}

bool header_is_among(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, FNM_CASEFOLD) != 0)
        patterns++;
    return *patterns;
}

/* Steps through a list such as "a, b=1" or "a=1; b=2". *item is the next one, without the space around it. */
static bool next_item(const char **list, char separator, struct piece *item) {
    *list += strspn(*list, (const char[]){' ', '\t', separator, '\0'});
    *item = (struct piece){*list, (size_t)(strchrnul(*list, separator) - *list)};
    *list += item->len;
    while (item->len && (item->data[item->len - 1] == ' ' || item->data[item->len - 1] == '\t'))
        item->len--;
    return item->len;
}

static bool is_named(struct piece item, const char *name) {
    size_t len = strlen(name);
    if (item.len < len || strncasecmp(item.data, name, len) != 0)
        return false;
    return item.len == len || item.data[len + strspn(item.data + len, " \t")] == '=';
}

void header_append_without(struct buffer *out, const char *list, char separator, const char *name, const char *other) {
    for (struct piece item; next_item(&list, separator, &item);)
        if (!is_named(item, name) && !is_named(item, other))
            buffer_printf(out, "%s%.*s", out->len ? (const char[]){separator, ' ', '\0'} : "", (int)item.len,
                          item.data);
}

const char *headers_find(const struct buffer *headers, const char *name) {
    FOR_HEADERS(headers, each, value)
    if (strcasecmp(each, name) == 0)
        return value;
    return NULL;
}

bool headers_has_token(const struct buffer *headers, const char *name, const char *token) {
    FOR_HEADERS(headers, each, value) {
        const char *list = strcasecmp(each, name) == 0 ? value : "";
        for (struct piece item; next_item(&list, ',', &item);)
            if (is_named(item, token))
                return true;
    }
    return false;
}

bool header_is_hop_by_hop(const char *name, const char *connection) {
    for (struct piece item; connection && next_item(&connection, ',', &item);)
        if (is_named(item, name))
            return true;
    return header_is_among(name, hop_by_hop);
}

void headers_add(struct buffer *list, const char *name, const char *value) {
    buffer_append(list, name, strlen(name) + 1);
    buffer_append(list, value, strlen(value) + 1);
}
