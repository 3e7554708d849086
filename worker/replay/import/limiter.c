#include "worker/replay/import/limiter.h"

#include <string.h>

static const char files_key[] = "files";

/* What to do with one code unit. */
struct action {
    bool keep;
    const char *insert; /* ASCII to write first, or NULL. */
};

static bool is_line_break(unsigned unit) {
    return unit == '\n' || unit == '\r';
}

/* A line break in a string means that the line was cut short, and the next one begins afresh. */
static struct action read_in_string(struct limiter *limiter, unsigned unit) {
    struct action usual = {.keep = !limiter->cutting};
    if (is_line_break(unit)) {
        limiter->quoted = limiter->after_backslash = limiter->in_list = limiter->in_files = limiter->cutting = false;
        limiter->hex_digits_left = 0;
        return (struct action){.keep = true};
    }
    if (limiter->after_backslash) {
        limiter->after_backslash = false;
        limiter->hex_digits_left = unit == 'u' ? 4 : 0;
        return usual;
    }
    if (unit == '"') {
        limiter->quoted = false;
        limiter->hex_digits_left = 0;
        limiter->cutting &= limiter->in_list;
        return usual;
    }
    limiter->after_backslash = unit == '\\';
    if (limiter->hex_digits_left) {
        limiter->hex_digits_left--;
        return usual;
    }
    int matched = limiter->files_matched;
    limiter->files_matched = matched >= 0 && unit && unit == (unsigned)files_key[matched] ? matched + 1 : -1;
    bool begins_character = limiter->width == 2 || (unit & 0xC0) != 0x80;
    size_t max_bytes = limiter->in_files ? limiter->max_files_bytes : limiter->max_text_bytes;
    /* Allow up to three extra bytes to finish a UTF-8 character. The bound makes sure that invalid UTF-8 is cut too. */
    if (++limiter->used <= max_bytes + (begins_character ? 0 : 3) || limiter->cutting)
        return usual;
    limiter->cutting = true;
    limiter->comma_dropped = false;
    return (struct action){.insert = limiter->in_files ? LIMITER_FILES_MARK "\"" : LIMITER_TEXT_MARK "\""};
}

static struct action read_between_strings(struct limiter *limiter, unsigned unit) {
    if (is_line_break(unit))
        return (struct action){.keep = true};
    if (unit == '"') {
        limiter->quoted = true;
        limiter->files_matched = 0;
        limiter->used = limiter->in_list || limiter->in_files ? limiter->used : 0;
    }
    if (unit == '"' || unit == ',')
        limiter->comma_dropped = unit == ',';
    if (unit == '"' || unit == ',' || unit == ' ' || unit == '\t')
        return (struct action){.keep = !limiter->cutting};
    struct action action = {.keep = true, .insert = limiter->cutting && limiter->comma_dropped ? "," : NULL};
    limiter->cutting = false;
    limiter->in_list = unit == '[';
    if (unit == '[' || unit == ']') {
        limiter->in_files = unit == '[' && limiter->files_matched == (int)strlen(files_key);
        limiter->used = 0;
    }
    limiter->files_matched = unit == ':' ? limiter->files_matched : -1;
    return action;
}

static void append_ascii(const struct limiter *limiter, const char *text, struct buffer *out) {
    for (; *text; text++) {
        char unit[2] = {0};
        unit[limiter->big_endian] = *text;
        buffer_append(out, unit, limiter->width);
    }
}

/* len is a whole number of units. */
static void read_units(struct limiter *limiter, const unsigned char *bytes, size_t len, struct buffer *out) {
    size_t width = limiter->width, written = 0;
    for (size_t at = 0; at < len; at += width) {
        unsigned unit =
            width == 1 ? bytes[at] : (unsigned)bytes[at + !limiter->big_endian] << 8 | bytes[at + limiter->big_endian];
        struct action action = limiter->quoted ? read_in_string(limiter, unit) : read_between_strings(limiter, unit);
        if (action.keep && !action.insert)
            continue;
        if (written < at)
            buffer_append(out, bytes + written, at - written);
        if (action.insert)
            append_ascii(limiter, action.insert, out);
        written = action.keep ? at : at + width;
    }
    buffer_append(out, bytes + written, len - written);
}

/* By the same signs as common/wire/json_stream.c: a byte order mark, or a zero byte beside ASCII. */
static void detect_encoding(struct limiter *limiter) {
    const unsigned char *first = limiter->partial;
    bool little = (first[0] == 0xFF && first[1] == 0xFE) || (first[0] && !first[1]);
    limiter->big_endian = (first[0] == 0xFE && first[1] == 0xFF) || (!first[0] && first[1]);
    limiter->width = little || limiter->big_endian ? 2 : 1;
}

void limiter_feed(struct limiter *limiter, const void *bytes, size_t len, struct buffer *out) {
    const unsigned char *rest = bytes;
    while (len) {
        size_t whole = limiter->width && !limiter->partial_len ? len - len % limiter->width : 0;
        if (whole) {
            read_units(limiter, rest, whole, out);
            rest += whole;
            len -= whole;
            continue;
        }
        limiter->partial[limiter->partial_len++] = *rest++;
        len--;
        if (limiter->partial_len < sizeof limiter->partial)
            continue;
        if (!limiter->width)
            detect_encoding(limiter);
        read_units(limiter, limiter->partial, sizeof limiter->partial, out);
        limiter->partial_len = 0;
    }
}

void limiter_end(struct limiter *limiter, struct buffer *out) {
    buffer_append(out, limiter->partial, limiter->partial_len);
    limiter->partial_len = 0;
}
