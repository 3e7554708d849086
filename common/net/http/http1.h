/* Reads one HTTP/1 request or response, in pieces of any size, from a peer that may be hostile. It is strict: what
 * could be read in two ways is an error. Its users pass on nothing that it reads as framing, and use no connection
 * twice. No I/O. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/net/http/headers.h"

/* With any interim responses before it. Also the limit for a chunk's line, and for the trailers. */
#define HTTP1_HEAD_MAX_BYTES 12288
#define HTTP1_MAX_HEADERS 128

enum http1_part {
    HTTP1_START_LINE,
    HTTP1_HEADERS,
    HTTP1_SIZED_BODY,
    HTTP1_BODY_UNTIL_CLOSE, /* Also all that follows a 101. */
    HTTP1_CHUNK_LINE,
    HTTP1_CHUNK,
    HTTP1_CHUNK_END,
    HTTP1_TRAILERS,
    HTTP1_DONE,
};

/* All zeroes is the start of the response to a request other than HEAD. */
struct http1 {
    bool is_request, answers_head;

    /* From HTTP1_HEAD on. */
    char *method, *target; /* Of a request. The target is printable ASCII. */
    int status;            /* Of a response: 101, or 200 to 599. */
    char *reason;
    bool is_1_0, chunked;
    int64_t size;          /* The Content-Length, or -1. */
    struct buffer headers; /* See headers.h. */

    enum http1_part part;
    struct buffer line;
    size_t line_bytes; /* Towards HTTP1_HEAD_MAX_BYTES. */
    int header_count;
    int64_t left_bytes;
};

enum http1_event {
    HTTP1_WANTS_MORE, /* The input is used up. */
    HTTP1_HEAD,
    HTTP1_BODY, /* *body is a part of the input. */
    HTTP1_END,
    HTTP1_INVALID, /* The error has none of the peer's words. */
};

/* Takes from the front of the input. Call it again after HTTP1_HEAD and HTTP1_BODY. */
enum http1_event http1_read(struct http1 *message, struct piece *input, struct piece *body, struct error *err);
void http1_free(struct http1 *message);
