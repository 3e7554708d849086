/* libcurl forbids most calls from inside its callbacks. So those only fill and empty buffers and mark the call as
 * due, and the user's callbacks run afterwards, from serve(). */
#include <ctype.h>
#include <string.h>
#include <utlist.h>

#include "common/base/memory.h"
#include "common/net/http/internal.h"

#define WINDOW_BYTES (256 * KIB) /* Held for a streamed body, each way. */
#define MAX_HEADER_BYTES (128 * KIB)
#define MAX_REFUSAL_BYTES (64 * KIB)

struct http_call {
    struct http *http;
    CURL *easy;
    struct curl_slist *headers;
    struct transfer_detail detail;
    uv_timer_t stall;
    int64_t stall_ms, max_bytes, received_bytes, unwritten_bytes;

    void (*writable)(void *arg);
    void (*data)(void *arg, const struct http_response *response, const char *bytes, size_t len);
    http_done_fn *done;
    void *arg;

    struct http_response response;
    struct buffer in, out;
    size_t out_sent;
    bool out_ended, asked;     /* asked: `writable` has run and is not answered yet. */
    bool recv_held, send_held; /* libcurl's two pauses. */
    bool finished, released, due;
    struct error err; /* Its kind is 0 on success. */
    struct http_call *prev, *next, *due_prev, *due_next;
};

struct http {
    uv_loop_t *loop;
    struct multi *multi;
    struct http_call *calls, *due;
};

static void mark_due(struct http_call *call) {
    if (call->due || call->released)
        return;
    call->due = true;
    DL_APPEND2(call->http->due, call, due_prev, due_next);
    multi_wake(call->http->multi);
}

static void unmark_due(struct http_call *call) {
    if (call->due)
        DL_DELETE2(call->http->due, call, due_prev, due_next);
    call->due = false;
}

static void finish(struct http_call *call) {
    if (call->easy) {
        curl_multi_remove_handle(multi_handle(call->http->multi), call->easy);
        curl_easy_cleanup(call->easy);
        call->easy = NULL;
    }
    call->finished = true;
    uv_timer_stop(&call->stall);
    mark_due(call);
}

static void free_call(uv_handle_t *stall) {
    struct http_call *call = stall->data;
    curl_slist_free_all(call->headers);
    buffer_free(&call->response.body);
    buffer_free(&call->response.headers);
    buffer_free(&call->in);
    buffer_free(&call->out);
    free(call);
}

/* The memory lasts until the loop's next turn, so a caller up the stack can still look at `released`. */
static void release(struct http_call *call) {
    call->released = true;
    finish(call);
    unmark_due(call);
    DL_DELETE(call->http->calls, call);
    uv_close((uv_handle_t *)&call->stall, free_call);
}

static void on_stall(uv_timer_t *stall) {
    struct http_call *call = stall->data;
    if (call->send_held)
        return; /* We paused the transfer, so the server is not being slow. */
    error_set(&call->err, ERROR_TRANSIENT, "the server was silent for %lld ms", (long long)call->stall_ms);
    finish(call);
}

static void note_progress(struct http_call *call) {
    if (call->stall_ms > 0 && !call->finished)
        uv_timer_start(&call->stall, on_stall, (uint64_t)call->stall_ms, (uint64_t)call->stall_ms);
}

/* Keeps each header as "name\0value\0". */
static size_t on_header(char *line, size_t size, size_t len, void *arg) {
    struct http_call *call = arg;
    struct buffer *headers = &call->response.headers;
    note_progress(call);
    if (len > 5 && memcmp(line, "HTTP/", 5) == 0) {
        long status = 0;
        curl_easy_getinfo(call->easy, CURLINFO_RESPONSE_CODE, &status);
        call->response.status = (int)status;
        buffer_free(headers); /* Drops the headers of a 100 Continue. */
        return len;
    }
    if (headers->len + len > MAX_HEADER_BYTES) {
        error_set(&call->err, ERROR_FULL, "the response's headers are larger than %zu bytes", MAX_HEADER_BYTES);
        return 0;
    }
    const char *colon = memchr(line, ':', len);
    if (!colon || memchr(line, '\0', len))
        return len;
    const char *value = colon + 1, *end = line + len;
    while (value < end && isspace((unsigned char)*value))
        value++;
    while (end > value && isspace((unsigned char)end[-1]))
        end--;
    buffer_append(headers, line, (size_t)(colon - line));
    buffer_append(headers, "", 1);
    buffer_append(headers, value, (size_t)(end - value));
    buffer_append(headers, "", 1);
    return len;
}

static size_t on_body(char *bytes, size_t size, size_t len, void *arg) {
    struct http_call *call = arg;
    bool streamed = call->data && call->response.status / 100 == 2;
    note_progress(call);
    if (streamed && call->in.len >= WINDOW_BYTES) {
        call->recv_held = true;
        return CURL_WRITEFUNC_PAUSE;
    }
    if (call->data && !streamed) {
        size_t room = MAX_REFUSAL_BYTES - call->response.body.len;
        buffer_append(&call->response.body, bytes, len < room ? len : room);
        return len <= room ? len : 0;
    }
    call->received_bytes += (int64_t)len;
    if (call->max_bytes != HTTP_UNLIMITED && call->received_bytes > call->max_bytes) {
        error_set(&call->err, ERROR_FULL, "the response is larger than %lld bytes", (long long)call->max_bytes);
        return 0;
    }
    buffer_append(streamed ? &call->in : &call->response.body, bytes, len);
    if (streamed)
        mark_due(call);
    return len;
}

static size_t on_upload(char *out, size_t size, size_t room, void *arg) {
    struct http_call *call = arg;
    size_t len = call->out.len - call->out_sent;
    note_progress(call);
    if (len == 0 && call->out_ended)
        return 0;
    mark_due(call);
    if (len == 0) {
        call->send_held = true;
        return CURL_READFUNC_PAUSE;
    }
    len = len < room ? len : room;
    memcpy(out, call->out.data + call->out_sent, len);
    call->out_sent += len;
    return len;
}

static void report(struct http_call *call) {
    release(call);
    buffer_reserve(&call->response.body, 1);
    buffer_commit(&call->response.body, 0);
    call->done(call->arg, &call->response, call->err.kind ? &call->err : NULL);
}

static void resume_transfer(struct http_call *call) {
    bool recv_held = call->recv_held && call->in.len > 0;
    bool send_held = call->send_held && call->out.len == call->out_sent && !call->out_ended;
    if (recv_held == call->recv_held && send_held == call->send_held)
        return;
    call->recv_held = recv_held;
    call->send_held = send_held;
    note_progress(call);
    CURLcode code = curl_easy_pause(call->easy, (recv_held ? CURLPAUSE_RECV : 0) | (send_held ? CURLPAUSE_SEND : 0));
    if (code == CURLE_OK)
        return;
    if (!call->err.kind)
        transfer_error(code, &call->detail, &call->err);
    finish(call);
}

static void serve(struct http_call *call) {
    if (call->in.len > 0) {
        scoped_buffer struct buffer piece = call->in;
        call->in = (struct buffer){0};
        call->data(call->arg, &call->response, piece.data, piece.len);
    }
    if (!call->finished && call->writable && !call->asked && !call->out_ended &&
        call->out.len - call->out_sent < WINDOW_BYTES) {
        call->asked = true;
        call->writable(call->arg);
    }
    if (!call->finished)
        resume_transfer(call);
    else if (!call->released)
        report(call);
}

static void on_progress(void *arg) {
    struct http *http = arg;
    int left;
    for (CURLMsg *message; (message = curl_multi_info_read(multi_handle(http->multi), &left));) {
        char *owner = NULL;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
        struct http_call *call = (struct http_call *)owner;
        CURLcode code = message->data.result;
        bool refusal_cut = code == CURLE_WRITE_ERROR && call->response.body.len == MAX_REFUSAL_BYTES;
        if (code != CURLE_OK && !refusal_cut && !call->err.kind)
            transfer_error(code, &call->detail, &call->err);
        finish(call);
    }
    /* Only those due now, so that a callback which keeps sending cannot hold the loop. */
    struct http_call *call;
    size_t count;
    DL_COUNT2(http->due, call, count, due_next);
    while (count-- > 0 && (call = http->due)) {
        unmark_due(call);
        serve(call);
    }
}

struct http *http_open(uv_loop_t *loop) {
    struct http *http = memory_zeroed(sizeof *http);
    http->loop = loop;
    http->multi = multi_open(loop, on_progress, http);
    return http;
}

static void set_body(struct http_call *call, const struct http_request *request, const char *method) {
    if (request->writable) {
        call->unwritten_bytes = request->stream_len;
        call->out_ended = request->stream_len == 0;
        curl_easy_setopt(call->easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(call->easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->stream_len);
        curl_easy_setopt(call->easy, CURLOPT_READFUNCTION, on_upload);
        curl_easy_setopt(call->easy, CURLOPT_READDATA, call);
    } else if (request->body || strcmp(method, "POST") == 0 || strcmp(method, "PUT") == 0) {
        /* Unlike a streamed body, libcurl can send this again if a kept connection proves dead. */
        buffer_append(&call->out, request->body ? request->body : "", request->body_len);
        curl_easy_setopt(call->easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)request->body_len);
        curl_easy_setopt(call->easy, CURLOPT_POSTFIELDS, request->body_len ? call->out.data : "");
    }
    curl_easy_setopt(call->easy, CURLOPT_CUSTOMREQUEST, method);
    if (strcmp(method, "HEAD") == 0)
        curl_easy_setopt(call->easy, CURLOPT_NOBODY, 1L);
}

static int set_headers(struct http_call *call, const char *const *headers) {
    bool typed = false;
    for (; headers && *headers; headers++) {
        if (strpbrk(*headers, "\r\n"))
            return error_set(&call->err, ERROR_INVALID, "a request header holds a line break");
        typed = typed || strncasecmp(*headers, "Content-Type:", 13) == 0;
        call->headers = must(curl_slist_append(call->headers, *headers));
    }
    /* An empty value drops what libcurl would add: a form's type, and a round trip before the body. */
    if (!typed)
        call->headers = must(curl_slist_append(call->headers, "Content-Type:"));
    call->headers = must(curl_slist_append(call->headers, "Expect:"));
    curl_easy_setopt(call->easy, CURLOPT_HTTPHEADER, call->headers);
    return 0;
}

struct http_call *http_send(struct http *http, const struct http_request *request, http_done_fn *done, void *arg) {
    struct http_call *call = memory_zeroed(sizeof *call);
    call->http = http;
    call->writable = request->writable;
    call->data = request->data;
    call->done = done;
    call->arg = arg;
    call->stall_ms = request->stall_ms;
    call->max_bytes = request->max_bytes ? request->max_bytes : HTTP_DEFAULT_MAX_BYTES;
    uv_timer_init(http->loop, &call->stall);
    call->stall.data = call;
    DL_APPEND(http->calls, call);

    call->easy = transfer_new(request->url, &request->route, &call->detail);
    curl_easy_setopt(call->easy, CURLOPT_PRIVATE, call);
    curl_easy_setopt(call->easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(call->easy, CURLOPT_HEADERDATA, call);
    curl_easy_setopt(call->easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(call->easy, CURLOPT_WRITEDATA, call);
    if (request->timeout_ms != HTTP_UNLIMITED)
        curl_easy_setopt(call->easy, CURLOPT_TIMEOUT_MS,
                         (long)(request->timeout_ms ? request->timeout_ms : HTTP_DEFAULT_TIMEOUT_MS));
    set_body(call, request, request->method ? request->method : "GET");

    if (set_headers(call, request->headers) == 0) {
        CURLMcode code = curl_multi_add_handle(multi_handle(http->multi), call->easy);
        if (code != CURLM_OK)
            error_set(&call->err, ERROR_SYSTEM, "%s", curl_multi_strerror(code));
    }
    if (call->err.kind)
        finish(call);
    else if (call->writable)
        mark_due(call);
    note_progress(call);
    return call;
}

void http_write(struct http_call *call, const void *bytes, size_t len) {
    if (call->finished || call->out_ended)
        return;
    if (call->out_sent > 0)
        buffer_consume(&call->out, call->out_sent);
    call->out_sent = 0;
    buffer_append(&call->out, bytes, len);
    call->asked = false;
    if (call->unwritten_bytes > 0) {
        call->unwritten_bytes -= (int64_t)len;
        call->out_ended = call->unwritten_bytes <= 0;
        if (call->unwritten_bytes < 0) {
            error_set(&call->err, ERROR_INVALID, "the request's body is longer than its stated length");
            finish(call);
        }
    }
    mark_due(call);
}

void http_cancel(struct http_call *call) {
    if (call && !call->released)
        release(call);
}

size_t http_fail_all(struct http *http) {
    size_t count = 0;
    for (; http->calls; count++) {
        error_set(&http->calls->err, ERROR_TRANSIENT, "shutting down");
        report(http->calls);
    }
    return count;
}

void http_close(struct http *http) {
    http_fail_all(http);
    multi_close(http->multi);
    free(http);
}

const char *http_header(const struct http_response *response, const char *name) {
    for (size_t at = 0; at < response->headers.len;) {
        const char *key = response->headers.data + at, *value = key + strlen(key) + 1;
        if (strcasecmp(key, name) == 0)
            return value;
        at += strlen(key) + strlen(value) + 2;
    }
    return NULL;
}

void http_escape(struct buffer *out, const char *text, const char *keep) {
    buffer_reserve(out, 0);
    for (; *text; text++) {
        unsigned char c = (unsigned char)*text;
        if ((c < 0x80 && isalnum(c)) || strchr("-._~", c) || (keep && strchr(keep, c)))
            buffer_append(out, text, 1);
        else
            buffer_printf(out, "%%%02X", c);
    }
}
