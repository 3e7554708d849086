/* Any bytes, as a sandbox's HTTP response, whole and in pieces, and then through the filters of headers. Also as a
 * browser's grant. */
#include <assert.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/net/http/http1.h"
#include "worker/gateway/ports/grants.h"
#include "worker/gateway/ports/headers.h"

#define PREFIX "/v1/sessions/s/ports/80"

static void check_filtered(const struct buffer *headers, const char *prefix) {
    struct port_request request = {.method = "GET", .target = "/a/b?c", .port = 80, .prefix = prefix};
    scoped_buffer struct buffer out = {0}, head = {0};
    headers_filter_response(&out, &request, headers);
    FOR_HEADERS(&out, name, value) {
        assert(http_is_token(name) && http_is_field_value(value));
        assert(strcasecmp(name, "Content-Length") != 0 && strcasecmp(name, "Transfer-Encoding") != 0);
        assert(!prefix || strcasecmp(name, "Set-Cookie") != 0);
        if (prefix && strcasecmp(name, "Location") == 0) {
            scoped_text char *path = memory_copy(value, strcspn(value, "?#"));
            assert(strncmp(path, PREFIX "/", strlen(PREFIX "/")) == 0 && !strstr(path, "/..") && !strchr(path, '\\'));
        }
    }
    headers_write_request(&head, &request, headers, &(struct keys){0});
    assert(strstr(head.data, "\r\n\r\n") == head.data + head.len - 4);
}

/* Writes down all that a caller would see. */
static void read_in_steps(struct buffer *seen, const char *data, size_t size, size_t step) {
    struct http1 response = {0};
    enum http1_event event = HTTP1_WANTS_MORE;
    for (size_t at = 0; at < size && event == HTTP1_WANTS_MORE; at += step) {
        struct piece input = {data + at, size - at < step ? size - at : step}, body;
        while ((event = http1_read(&response, &input, &body, &(struct error){0})) == HTTP1_HEAD ||
               event == HTTP1_BODY) {
            if (event == HTTP1_BODY) {
                buffer_append(seen, body.data, body.len);
                continue;
            }
            assert(response.status == 101 || (response.status >= 200 && response.status <= 599));
            assert(response.headers.len <= HTTP1_HEAD_MAX_BYTES);
            buffer_printf(seen, "%d %lld ", response.status, (long long)response.size);
            buffer_append(seen, response.headers.data, response.headers.len);
            check_filtered(&response.headers, step == 1 ? PREFIX : NULL);
        }
    }
    buffer_printf(seen, " %d", (int)event);
    http1_free(&response);
}

static void read_as_grant(const char *text) {
    static const struct identity anyone = {.namespace = "n", .secret = {1}};
    struct grant made = {&anyone, memory_copy(text, strnlen(text, 128)), 80, 2}, read;
    scoped_text char *label = grant_label(&made);
    scoped_text char *host = text_format("%s.localhost", label);
    scoped_text char *written = grant_write(&made);
    assert(!grant_read(&read, text, host, &(struct keys){0}, &anyone, 1));
    assert(!grant_read(&read, written, text, &(struct keys){0}, &anyone, 1));
    assert(grant_read(&read, written, host, &(struct keys){0}, &anyone, 1) && strcmp(read.session, made.session) == 0);
    free(read.session);
    free(made.session);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_buffer struct buffer whole = {0}, bytewise = {0};
    scoped_text char *text = memory_copy(data, size);
    read_in_steps(&whole, (const char *)data, size, size + 2);
    read_in_steps(&bytewise, (const char *)data, size, 1);
    assert(whole.len == bytewise.len && memcmp(whole.data, bytewise.data, whole.len) == 0);
    read_as_grant(text);
    return 0;
}
