/* The JSON half of the codec. Jansson parses, and this file enforces the limits before it does. */
#include <string.h>

#include "common/wire/codec/formats.h"

/* Jansson takes no limits, and spends some 200 bytes on each `{}`, so count before it builds anything. */
static int check_size(const char *bytes, size_t len, struct error *err) {
    size_t depth = 0, deepest = 0, items = 1;
    bool quoted = false, opened = false;
    for (size_t i = 0; i < len; i++) {
        char c = bytes[i];
        if (quoted) {
            i += c == '\\';
            quoted = c != '"';
        } else if (c > ' ') {
            bool closes = c == ']' || c == '}';
            items += c == ',' || (opened && !closes);
            opened = c == '[' || c == '{';
            quoted = c == '"';
            depth = depth + opened - (closes && depth);
            deepest = depth > deepest ? depth : deepest;
        }
    }
    return codec_check_limits(deepest, items, err);
}

static size_t byte_order_mark(const char *bytes, size_t len) {
    return len >= 3 && memcmp(bytes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

static const char *skip_blanks(const char *at, const char *end) {
    while (at < end && (unsigned char)*at <= ' ')
        at++;
    return at;
}

/* Finds a key's or a value's end by quotes and brackets alone. NULL if it is cut short. */
static const char *skip_item(const char *at, const char *end) {
    size_t depth = 0;
    for (bool quoted = false; at < end; at++) {
        if (quoted && *at == '\\' && at + 1 < end) {
            at++;
        } else if (quoted || *at == '"') {
            quoted = quoted != (*at == '"');
            if (!quoted && !depth)
                return at + 1;
        } else if (*at == '[' || *at == '{') {
            depth++;
        } else if (!depth && ((unsigned char)*at <= ' ' || strchr(",:]}", *at))) {
            return at;
        } else if ((*at == ']' || *at == '}') && --depth == 0) {
            return at + 1;
        }
    }
    return NULL;
}

/* The item after the separator at *at, which it moves on. */
static bool next_item(const char **at, const char *end, char separator, struct span *item) {
    const char *start = skip_blanks(*at, end);
    if (start == end || *start != separator)
        return false;
    start = skip_blanks(start + 1, end);
    *at = skip_item(start, end);
    *item = (struct span){start, *at ? (size_t)(*at - start) : 0};
    return *at != NULL;
}

void codec_json_members(const char *bytes, size_t len, member_fn *visit, void *arg) {
    const char *at = bytes + byte_order_mark(bytes, len), *end = bytes + len;
    struct span key, value;
    for (char before = '{'; next_item(&at, end, before, &key) && next_item(&at, end, ':', &value); before = ',')
        visit(arg, key, value);
}

json_t *codec_json_decode(const char *bytes, size_t len, struct error *err) {
    size_t mark = byte_order_mark(bytes, len);
    if (check_size(bytes, len, err) < 0)
        return NULL;
    json_error_t problem;
    json_t *value = json_loadb(bytes + mark, len - mark, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    if (!value)
        error_set(err, ERROR_INVALID, "invalid JSON at line %d, column %d: %s", problem.line, problem.column,
                  problem.text);
    return value;
}
