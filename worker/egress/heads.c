#include "worker/egress/heads.h"

#include <curl/curl.h>

#include "common/base/memory.h"
#include "common/base/text.h"

#define DECODINGS_MAX 4
#define WORD_BREAKS " \t\"',;:="
#define SECRET_MIN_BYTES 8 /* A shorter value, such as a version, would be found in unrelated headers. */

/* With these, the server or a proxy in front of it could take the secrets to another host, path or method. */
static const char *const not_for_upstreams[] = {
    "Forwarded",      "X-Forwarded-*",     "X-Host", "X-Original-*", "X-Rewrite-URL",
    "X-HTTP-Method*", "X-Method-Override", NULL};
static const char *const never_secret[] = {"Accept*", "Content-*", "User-Agent", "*-Version", NULL};
/* A cookie may be as good as the secret for which it was given. */
static const char *const not_from_upstreams[] = {"Set-Cookie*", "Alt-Svc", NULL};

bool heads_ask_for_websocket(const struct http1 *request) {
    return headers_has_token(&request->headers, "Upgrade", "websocket");
}

bool heads_path_stays_below(const char *path) {
    scoped_buffer struct buffer text = {0};
    buffer_append(&text, path, strcspn(path, "?"));
    for (int round = 0; round < DECODINGS_MAX; round++) {
        if (memmem(text.data, text.len, "/..", 3) || memchr(text.data, '\\', text.len))
            return false;
        int len;
        char *decoded = must(curl_easy_unescape(NULL, text.data, (int)text.len, &len));
        bool same = (size_t)len == text.len;
        text.len = 0;
        buffer_append(&text, decoded, (size_t)len);
        curl_free(decoded);
        if (same)
            return true;
    }
    return false;
}

static void write_framing(struct buffer *out, int64_t size, bool chunked, bool websocket) {
    if (chunked)
        buffer_printf(out, "Transfer-Encoding: chunked\r\n");
    else if (size >= 0)
        buffer_printf(out, "Content-Length: %lld\r\n", (long long)size);
    buffer_printf(out, "Connection: %s\r\n\r\n", websocket ? "Upgrade\r\nUpgrade: websocket" : "close");
}

void heads_write_request(struct buffer *out, const struct http1 *request, const char *path,
                         const struct destination *destination) {
    const struct upstream *upstream = destination->upstream;
    const char *connection = headers_find(&request->headers, "Connection");
    struct host host = destination->host;
    char authority[HOST_TEXT_SIZE];
    host.port = host.port == 80 ? 0 : host.port;
    host_format(authority, &host);
    buffer_printf(out, "%s %s%s%s HTTP/1.1\r\nHost: %s\r\n", request->method, upstream ? upstream->path : "",
                  *path == '/' ? "" : "/", path, upstream ? upstream->authority : authority);
    FOR_HEADERS(&request->headers, name, value) {
        bool replaced =
            upstream && (header_is_among(name, not_for_upstreams) || headers_find(&upstream->headers, name));
        if (!replaced && !header_is_hop_by_hop(name, connection) && strcasecmp(name, "Host") != 0)
            buffer_printf(out, "%s: %s\r\n", name, value);
    }
    if (upstream) {
        FOR_HEADERS(&upstream->headers, name, value) {
            buffer_printf(out, "%s: %s\r\n", name, value);
        }
    }
    write_framing(out, request->size, request->chunked, heads_ask_for_websocket(request));
}

/* Whether the text contains any long word of the operator's headers, such as TOKEN in `Bearer TOKEN` or
 * `key="TOKEN"`. */
static bool holds_secret(const struct upstream *upstream, const char *text) {
    FOR_HEADERS(&upstream->headers, name, value) {
        const char *word = header_is_among(name, never_secret) ? "" : value;
        for (size_t len; (len = strcspn(word += strspn(word, WORD_BREAKS), WORD_BREAKS)); word += len)
            if (len >= SECRET_MIN_BYTES && memmem(text, strlen(text), word, len))
                return true;
    }
    return false;
}

static bool is_path(const char *location) {
    return *location == '/' && location[1] != '/';
}

/* What follows the upstream's own URL in a redirect, or NULL if that leads elsewhere. */
static const char *within_upstream(const struct upstream *upstream, const char *location) {
    const char *path = is_path(location) ? location : text_after(location, upstream->origin);
    const char *rest = path ? text_after(path, upstream->path) : NULL;
    return rest && (!*rest || strchr("/?#", *rest)) ? rest : NULL;
}

void heads_write_response(struct buffer *out, const struct http1 *response, bool chunked,
                          const struct destination *destination) {
    const struct upstream *upstream = destination->upstream;
    const char *connection = headers_find(&response->headers, "Connection");
    buffer_printf(out, "HTTP/1.1 %d %s\r\n", response->status,
                  upstream && holds_secret(upstream, response->reason) ? "" : response->reason);
    FOR_HEADERS(&response->headers, name, value) {
        if (header_is_hop_by_hop(name, connection) ||
            (upstream && (header_is_among(name, not_from_upstreams) || holds_secret(upstream, value))))
            continue;
        bool redirects = upstream && strcasecmp(name, "Location") == 0;
        const char *rest = redirects ? within_upstream(upstream, value) : NULL;
        if (rest)
            buffer_printf(out, "%s: http://%s%s\r\n", name, upstream->host.name, rest);
        else if (redirects && is_path(value))
            /* Make the path absolute, or the client would resolve it under the upstream's URL. */
            buffer_printf(out, "%s: %s%s\r\n", name, upstream->origin, value);
        else
            buffer_printf(out, "%s: %s\r\n", name, value);
    }
    write_framing(out, response->size, chunked, response->status == 101);
}

void heads_write_refusal(struct buffer *out, int status, const char *reason, bool with_body) {
    scoped_text char *body = text_format("sandfleet: %s\n", reason);
    buffer_printf(out, "HTTP/1.1 %d sandfleet: %s\r\nContent-Type: text/plain\r\n", status, reason);
    write_framing(out, (int64_t)strlen(body), false, false);
    buffer_append(out, body, with_body ? strlen(body) : 0);
}
