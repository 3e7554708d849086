#include "common/net/http/http1.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/memory.h"

#define CONNECTION_MAX_BYTES 256 /* Each header's name is searched for in that value, so it must be short. */
#define DIGITS "0123456789"
#define SIZE_MAX_DIGITS 15 /* Fits int64_t in base 16 too. */

static int take_request_line(struct http1 *message, char *line, struct error *err) {
    const char *method = strsep(&line, " "), *target = strsep(&line, " ");
    message->is_1_0 = line && strcmp(line, "HTTP/1.0") == 0;
    if (!line || !http_is_token(method) || !*target || (!message->is_1_0 && strcmp(line, "HTTP/1.1") != 0))
        return error_set(err, ERROR_INVALID, "it does not begin with an HTTP/1 request line");
    for (const char *at = target; *at; at++)
        if ((unsigned char)*at <= ' ' || (unsigned char)*at >= 0x7f)
            return error_set(err, ERROR_INVALID, "its target is not printable ASCII");
    message->method = text_copy(method);
    message->target = text_copy(target);
    message->size = -1;
    message->part = HTTP1_HEADERS;
    return 0;
}

static int take_status_line(struct http1 *message, const char *line, struct error *err) {
    if ((strncmp(line, "HTTP/1.1 ", 9) != 0 && strncmp(line, "HTTP/1.0 ", 9) != 0) || strspn(line + 9, DIGITS) != 3 ||
        (line[12] && line[12] != ' ') || line[9] < '1' || line[9] > '5')
        return error_set(err, ERROR_INVALID, "it does not begin with an HTTP/1 status line");
    message->status = (int)strtol(line + 9, NULL, 10);
    text_replace(&message->reason, line[12] ? line + 13 : "");
    message->is_1_0 = line[7] == '0';
    message->size = -1;
    message->chunked = false;
    message->header_count = 0;
    buffer_free(&message->headers);
    message->part = HTTP1_HEADERS;
    return 0;
}

static int take_framing(struct http1 *message, const char *name, const char *value, struct error *err) {
    if (strcasecmp(name, "Connection") == 0 && strlen(value) > CONNECTION_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "its Connection is longer than %d bytes", CONNECTION_MAX_BYTES);
    if (strcasecmp(name, "Transfer-Encoding") == 0) {
        if (message->chunked || strcasecmp(value, "chunked") != 0)
            return error_set(err, ERROR_INVALID, "its Transfer-Encoding is not chunked");
        message->chunked = true;
    } else if (strcasecmp(name, "Content-Length") == 0) {
        size_t digits = strspn(value, DIGITS);
        int64_t size = strtoll(value, NULL, 10);
        if (!digits || digits > SIZE_MAX_DIGITS || value[digits] || (message->size >= 0 && message->size != size))
            return error_set(err, ERROR_INVALID, "its Content-Length is not one number");
        message->size = size;
    }
    if (message->chunked && message->size >= 0)
        return error_set(err, ERROR_INVALID, "it has both Content-Length and Transfer-Encoding");
    return 0;
}

static int take_header(struct http1 *message, char *line, struct error *err) {
    char *value = strchr(line, ':');
    if (value)
        *value++ = '\0';
    if (!value || !http_is_token(line))
        return error_set(err, ERROR_INVALID, "a header has no valid name");
    if (++message->header_count > HTTP1_MAX_HEADERS)
        return error_set(err, ERROR_INVALID, "it has more than %d headers", HTTP1_MAX_HEADERS);
    value += strspn(value, " \t");
    size_t len = strlen(value);
    while (len && (value[len - 1] == ' ' || value[len - 1] == '\t'))
        value[--len] = '\0';
    headers_add(&message->headers, line, value);
    return take_framing(message, line, value, err);
}

static enum http1_part part_after_head(const struct http1 *message) {
    if (message->is_request)
        return message->chunked ? HTTP1_CHUNK_LINE : message->size > 0 ? HTTP1_SIZED_BODY : HTTP1_DONE;
    if (message->status == 101)
        return HTTP1_BODY_UNTIL_CLOSE;
    if (message->status < 200)
        return HTTP1_START_LINE;
    if (message->answers_head || message->status == 204 || message->status == 304 || !message->size)
        return HTTP1_DONE;
    if (message->chunked)
        return HTTP1_CHUNK_LINE;
    return message->size < 0 ? HTTP1_BODY_UNTIL_CLOSE : HTTP1_SIZED_BODY;
}

static int take_chunk_line(struct http1 *message, const char *line, struct error *err) {
    size_t digits = strspn(line, DIGITS "abcdefABCDEF");
    const char *rest = line + digits + strspn(line + digits, " \t");
    if (!digits || digits > SIZE_MAX_DIGITS || (*rest && *rest != ';'))
        return error_set(err, ERROR_INVALID, "a chunk has no valid size");
    message->left_bytes = strtoll(line, NULL, 16);
    message->part = message->left_bytes ? HTTP1_CHUNK : HTTP1_TRAILERS;
    message->line_bytes = 0;
    return 0;
}

/* 1 at the end of the head. */
static int take_line(struct http1 *message, char *line, struct error *err) {
    switch (message->part) {
    case HTTP1_START_LINE:
        return message->is_request ? take_request_line(message, line, err) : take_status_line(message, line, err);
    case HTTP1_HEADERS:
        if (*line)
            return take_header(message, line, err);
        message->part = part_after_head(message);
        if (message->part == HTTP1_START_LINE)
            return 0;
        message->left_bytes = message->size;
        message->line_bytes = 0;
        return 1;
    case HTTP1_CHUNK_LINE:
        return take_chunk_line(message, line, err);
    case HTTP1_CHUNK_END:
        message->part = HTTP1_CHUNK_LINE;
        return *line ? error_set(err, ERROR_INVALID, "a chunk is longer than its size") : 0;
    default: /* Trailers are dropped. */
        message->part = *line ? HTTP1_TRAILERS : HTTP1_DONE;
        return 0;
    }
}

static int read_line(struct http1 *message, struct piece *input, struct error *err) {
    const char *end = memchr(input->data, '\n', input->len);
    size_t len = end ? (size_t)(end - input->data) + 1 : input->len;
    if ((message->line_bytes += len) > HTTP1_HEAD_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "its headers are larger than the limit of %d bytes", HTTP1_HEAD_MAX_BYTES);
    buffer_append(&message->line, input->data, len);
    *input = (struct piece){input->data + len, input->len - len};
    if (!end)
        return 0;
    char *line = message->line.data;
    len = message->line.len - 1;
    len -= len && line[len - 1] == '\r';
    line[len] = '\0';
    message->line.len = 0;
    if (strlen(line) != len || !http_is_field_value(line))
        return error_set(err, ERROR_INVALID, "a line has a control character");
    return take_line(message, line, err);
}

static struct piece read_body(struct http1 *message, struct piece *input) {
    struct piece body = *input;
    if (message->part != HTTP1_BODY_UNTIL_CLOSE) {
        body.len = (uint64_t)message->left_bytes < body.len ? (size_t)message->left_bytes : body.len;
        if (!(message->left_bytes -= (int64_t)body.len))
            message->part = message->part == HTTP1_CHUNK ? HTTP1_CHUNK_END : HTTP1_DONE;
    }
    *input = (struct piece){input->data + body.len, input->len - body.len};
    return body;
}

enum http1_event http1_read(struct http1 *message, struct piece *input, struct piece *body, struct error *err) {
    while (message->part != HTTP1_DONE && input->len) {
        if (message->part == HTTP1_SIZED_BODY || message->part == HTTP1_CHUNK ||
            message->part == HTTP1_BODY_UNTIL_CLOSE) {
            *body = read_body(message, input);
            return HTTP1_BODY;
        }
        int outcome = read_line(message, input, err);
        if (outcome)
            return outcome < 0 ? HTTP1_INVALID : HTTP1_HEAD;
    }
    return message->part == HTTP1_DONE ? HTTP1_END : HTTP1_WANTS_MORE;
}

void http1_free(struct http1 *message) {
    free(message->method);
    free(message->target);
    free(message->reason);
    buffer_free(&message->headers);
    buffer_free(&message->line);
    *message = (struct http1){0};
}
