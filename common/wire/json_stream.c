#include "common/wire/json_stream.h"

#include <string.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"

enum form { FORM_UNKNOWN, FORM_UTF8, FORM_UTF16_LITTLE, FORM_UTF16_BIG };
enum state { BETWEEN, INSIDE, RECOVERING };

struct cursor {
    size_t at, column;
    int64_t line;
    bool blank; /* The line has had only white space so far. */
    bool after_cr;
};

struct json_stream {
    size_t max_bytes;
    enum form form;
    struct buffer raw, text; /* Not yet converted to UTF-8, and converted. */
    bool ended;
    enum state state;
    struct cursor now, start;
    uint64_t arrays, array;
    size_t depth, values;
    int64_t array_line;
    bool quoted, escaped, wants_value;
    bool reports_skips;
    int64_t first_skipped, last_skipped; /* Lines; 0 for none. */
};

struct json_stream *json_stream_open(size_t max_item_bytes) {
    struct json_stream *stream = memory_zeroed(sizeof *stream);
    *stream = (struct json_stream){.max_bytes = max_item_bytes, .now = {.line = 1, .blank = true}};
    return stream;
}

void json_stream_report_skips(struct json_stream *stream) {
    stream->reports_skips = true;
}

void json_stream_close(struct json_stream *stream) {
    buffer_free(&stream->raw);
    buffer_free(&stream->text);
    free(stream);
}

/* JSON begins with ASCII, so UTF-16 shows by a zero byte even without its mark. */
static enum form detect_form(const unsigned char *first) {
    if ((first[0] == 0xFF && first[1] == 0xFE) || (first[0] && !first[1]))
        return FORM_UTF16_LITTLE;
    return (first[0] == 0xFE && first[1] == 0xFF) || (!first[0] && first[1]) ? FORM_UTF16_BIG : FORM_UTF8;
}

/* Whatever is not ASCII can only be in a string, where an escape stands for it. */
static size_t convert_utf16(struct json_stream *stream) {
    const unsigned char *bytes = (const unsigned char *)stream->raw.data;
    size_t at = 0, high = stream->form == FORM_UTF16_LITTLE;
    for (; at + 2 <= stream->raw.len; at += 2) {
        unsigned unit = (unsigned)bytes[at + high] << 8 | bytes[at + !high];
        if (unit < 0x80)
            buffer_append(&stream->text, &bytes[at + !high], 1);
        else if (unit == 0xFEFF)
            buffer_append(&stream->text, "\xEF\xBB\xBF", 3);
        else
            buffer_printf(&stream->text, "\\u%04x", unit);
    }
    return at;
}

void json_stream_feed(struct json_stream *stream, const void *bytes, size_t len) {
    size_t done = stream->state == INSIDE ? stream->start.at : stream->now.at;
    if (done)
        buffer_consume(&stream->text, done);
    stream->now.at -= done;
    stream->start.at = 0;
    if (stream->form == FORM_UTF8) {
        buffer_append(&stream->text, bytes, len);
        return;
    }
    buffer_append(&stream->raw, bytes, len);
    if (stream->raw.len < 2)
        return;
    if (stream->form == FORM_UNKNOWN)
        stream->form = detect_form((const unsigned char *)stream->raw.data);
    if (stream->form == FORM_UTF8)
        buffer_append(&stream->text, stream->raw.data, stream->raw.len);
    buffer_consume(&stream->raw, stream->form == FORM_UTF8 ? stream->raw.len : convert_utf16(stream));
}

void json_stream_end(struct json_stream *stream) {
    if (stream->form == FORM_UNKNOWN && stream->raw.len)
        buffer_append(&stream->text, stream->raw.data, stream->raw.len);
    stream->form = FORM_UTF8;
    stream->ended = true;
}

static bool is_space(char c) {
    return c == ' ' || c == '\t' || c == '\n' || c == '\r';
}

static void advance(struct json_stream *stream) {
    struct cursor *now = &stream->now;
    char c = stream->text.data[now->at++];
    bool ends_line = c == '\r' || c == '\n';
    now->line += c == '\r' || (c == '\n' && !now->after_cr);
    now->after_cr = c == '\r';
    now->column = ends_line ? 0 : now->column + 1;
    now->blank = ends_line || (now->blank && is_space(c));
}

static void lend(const struct json_stream *stream, struct json_item *item) {
    *item = (struct json_item){stream->text.data + stream->start.at, stream->now.at - stream->start.at, stream->values,
                               stream->start.line, stream->array};
}

/* Reports the error and rewinds to just after the item's first byte. If the item was cut short, the scan may have run
 * on into later lines that hold valid items. */
static enum json_stream_step syntax_error(struct json_stream *stream, struct json_item *item, struct error *err,
                                          const char *message) {
    lend(stream, item);
    error_set(err, ERROR_INVALID, "%s", message);
    stream->now = stream->start;
    advance(stream);
    stream->state = RECOVERING;
    return JSON_STREAM_FAULT;
}

/* Whether a value that begins here is no part of the current item, to judge by its indentation. */
static bool at_sibling(const struct json_stream *stream, char c) {
    return (c == '{' || c == '[') && stream->now.blank &&
           stream->now.column <= (stream->start.blank ? stream->start.column : 0);
}

static void recover(struct json_stream *stream) {
    while (stream->now.at < stream->text.len && !at_sibling(stream, stream->text.data[stream->now.at])) {
        char c = stream->text.data[stream->now.at];
        /* An array on one line loses the rest of that line. */
        bool beyond = stream->now.line > stream->start.line || (stream->array && !stream->start.blank);
        if (stream->reports_skips && beyond && !is_space(c)) {
            stream->first_skipped = stream->first_skipped ? stream->first_skipped : stream->now.line;
            stream->last_skipped = stream->now.line;
        }
        advance(stream);
    }
    if (stream->now.at == stream->text.len)
        return;
    if (!stream->start.blank || stream->now.column < stream->start.column)
        stream->array = 0;
    stream->state = BETWEEN;
}

static enum json_stream_step scan(struct json_stream *stream, struct json_item *item, struct error *err) {
    for (; stream->now.at < stream->text.len; advance(stream)) {
        char c = stream->text.data[stream->now.at];
        if (stream->now.at - stream->start.at >= stream->max_bytes) {
            scoped_text char *message = text_format("the value is over the limit of %zu bytes", stream->max_bytes);
            return syntax_error(stream, item, err, message);
        }
        if (stream->quoted) {
            if (c == '\n' || c == '\r')
                return syntax_error(stream, item, err, "the value is cut short: a line ends inside a string");
            stream->quoted = stream->escaped || c != '"';
            stream->escaped = !stream->escaped && c == '\\';
        } else if (!is_space(c)) {
            if (stream->depth && !stream->wants_value && at_sibling(stream, c))
                return syntax_error(stream, item, err, "the value is cut short: the next one begins before it ends");
            stream->wants_value = c == '[' || c == ',' || c == ':';
            stream->values += c == '[' || c == '{' || c == ',';
            stream->quoted = c == '"';
            stream->depth += c == '[' || c == '{';
            if (stream->depth > JSON_STREAM_MAX_DEPTH)
                return syntax_error(stream, item, err, "the value is nested too deeply");
            if ((c == ']' || c == '}') && --stream->depth == 0) {
                advance(stream);
                lend(stream, item);
                stream->state = BETWEEN;
                return JSON_STREAM_ITEM;
            }
        }
    }
    return stream->ended ? syntax_error(stream, item, err, "the value is cut short: the input ends inside it")
                         : JSON_STREAM_MORE;
}

/* Skips to the first byte of an item. False if more is needed to find one. */
static bool seek(struct json_stream *stream) {
    while (stream->now.at < stream->text.len) {
        const char *here = stream->text.data + stream->now.at;
        size_t left = stream->text.len - stream->now.at;
        if (*here == '\xEF' && left < 3 && !stream->ended)
            return false;
        if (left >= 3 && memcmp(here, "\xEF\xBB\xBF", 3) == 0) { /* Also later, where files were joined. */
            stream->now.at += 3;
            continue;
        }
        if (*here == '[' && !stream->array) {
            stream->array = ++stream->arrays;
            stream->array_line = stream->now.line;
        } else if (*here == ']' && stream->array) {
            stream->array = 0;
        } else if (!is_space(*here) && *here != ',' && *here != '\x1A' && *here != '\x1E') { /* DOS; RFC 7464. */
            return true;
        }
        advance(stream);
    }
    return false;
}

static enum json_stream_step report_skip(struct json_stream *stream, struct json_item *item, struct error *err) {
    *item = (struct json_item){.bytes = "", .line = stream->first_skipped};
    error_set(err, ERROR_INVALID, "skipped to the end of line %lld, in search of the next value",
              (long long)stream->last_skipped);
    stream->first_skipped = 0;
    return JSON_STREAM_FAULT;
}

enum json_stream_step json_stream_next(struct json_stream *stream, struct json_item *item, struct error *err) {
    if (stream->state == RECOVERING)
        recover(stream);
    if (stream->first_skipped && (stream->state != RECOVERING || stream->ended))
        return report_skip(stream, item, err);
    if (stream->state == BETWEEN && seek(stream)) {
        char first = stream->text.data[stream->now.at];
        stream->start = stream->now;
        stream->state = INSIDE;
        stream->depth = stream->values = 0;
        stream->quoted = stream->escaped = false;
        if (first != '{' && first != '[')
            return syntax_error(stream, item, err, "a JSON object was expected");
    }
    if (stream->state == INSIDE)
        return scan(stream, item, err);
    if (!stream->ended)
        return JSON_STREAM_MORE;
    if (stream->state == RECOVERING || !stream->array)
        return JSON_STREAM_END;
    *item = (struct json_item){.bytes = "", .line = stream->array_line, .array = stream->array};
    stream->array = 0;
    error_set(err, ERROR_INVALID, "the array is cut short: the input ends inside it");
    return JSON_STREAM_FAULT;
}
