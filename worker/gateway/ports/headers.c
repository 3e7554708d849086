#include "worker/gateway/ports/headers.h"

#include <curl/curl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/gateway/ports/grants.h"

/* Each of these lists holds patterns of header names, which match in any case. */
/* The gateway states these itself, or they describe the way to the gateway. */
static const char *const not_for_servers[] = {
    "Host", "Forwarded", "X-Forwarded-*", "X-Real-IP", "HTTP2-Settings", "E2b-Sandbox-*", "E2B-Traffic-Access-Token",
    NULL};
/* At the gateway's own origin these are the gateway's, or those of a proxy in front of it. */
static const char *const credentials[] = {"Authorization", "X-API-Key", "Cookie", NULL};
static const char *const not_for_clients[] = {
    /* What a browser applies to a whole host or site, or remembers. */
    "Strict-Transport-Security", "Clear-Site-Data", "Alt-Svc", "Public-Key-Pins*", "Expect-CT", "NEL", "Report-To",
    "Set-Cookie2", "Set-Login", "Sec-Session-*", "Secure-Session-*", "Attribution-Reporting-*",
    /* What lets other origins in. */
    "Access-Control-*", "Timing-Allow-Origin",
    /* Orders to a proxy or a cache in front of the gateway. */
    "X-Accel-*", "X-*Send*file*", "X-Reproxy-*", "Surrogate-*", "*-Cache-Control", "Edge-Control",
    /* What the gateway states. */
    "Via", "traceparent", NULL};
static const char *const only_for_own_origin[] = {"Set-Cookie",
                                                  "WWW-Authenticate",
                                                  "Service-Worker-Allowed",
                                                  "Refresh",
                                                  "Link",
                                                  "Accept-CH",
                                                  "Critical-CH",
                                                  "Origin-Agent-Cluster",
                                                  "Reporting-Endpoints",
                                                  "Use-As-Dictionary",
                                                  "Expires",
                                                  "Cache-Control",
                                                  "Content-Security-Policy*",
                                                  "X-Content-Type-Options",
                                                  NULL};

static bool holds_key(const struct keys *keys, const char *value) {
    const char *space = strrchr(value, ' ');
    return keys_find(keys, space ? space + 1 : value);
}

static void write_request_header(struct buffer *out, const struct port_request *request, const char *name,
                                 const char *value, const struct keys *keys) {
    scoped_buffer struct buffer changed = {0};
    if (header_is_among(name, credentials) && (request->prefix || holds_key(keys, value)))
        return;
    if (strcasecmp(name, "Origin") == 0) { /* The gateway has checked it, and a server compares it with Host. */
        buffer_printf(&changed, "http://localhost:%d", request->port);
    } else if (strcasecmp(name, "Cookie") == 0) {
        header_append_without(&changed, value, ';', GRANT_COOKIE, GRANT_SECURE_COOKIE);
        if (!changed.len)
            return;
    }
    buffer_printf(out, "%s: %s\r\n", name, changed.len ? changed.data : value);
}

void headers_write_request(struct buffer *out, const struct port_request *request, const struct buffer *headers,
                           const struct keys *keys) {
    const char *connection = headers_find(headers, "Connection");
    buffer_printf(out, "%s %s HTTP/1.1\r\nHost: localhost:%d\r\n", request->method, request->target, request->port);
    FOR_HEADERS(headers, name, value)
    if (http_is_token(name) && http_is_field_value(value) && !header_is_hop_by_hop(name, connection) &&
        !header_is_among(name, not_for_servers))
        write_request_header(out, request, name, value, keys);
    if (request->prefix)
        buffer_printf(out, "X-Forwarded-Prefix: %s\r\n", request->prefix);
    if (request->body_size < 0)
        buffer_printf(out, "Transfer-Encoding: chunked\r\n");
    else if (headers_find(headers, "Content-Length"))
        buffer_printf(out, "Content-Length: %lld\r\n", (long long)request->body_size);
    buffer_printf(out, "Connection: %s\r\n\r\n", request->is_websocket ? "Upgrade\r\nUpgrade: websocket" : "close");
}

/* Appends the part after its mark, if the URL has it. */
static void append_part(struct buffer *out, CURLU *url, const char *mark, CURLUPart part) {
    char *text = NULL;
    if (curl_url_get(url, part, &text, CURLU_DEFAULT_PORT) == CURLUE_OK)
        buffer_printf(out, "%s%s", mark, text);
    curl_free(text);
}

/* Whether no client or proxy could take a part of the path for `..`, however it decodes and splits it. */
static bool stays_below(const char *path) {
    int len;
    char *plain = must(curl_easy_unescape(NULL, path, 0, &len));
    bool stays = *path == '/' && path[1] != '/' && !strchr(path, '\t') && !memchr(plain, '\\', (size_t)len) &&
                 !memmem(plain, (size_t)len, "/..", 3);
    curl_free(plain);
    return stays;
}

/* Appends the path, query and fragment to which a redirect leads, if that is on the same server. */
static bool resolve_location(struct buffer *out, const struct port_request *request, const char *location) {
    static const char *const hosts[] = {"localhost", "127.0.0.1", "0.0.0.0", "\\[::1\\]", "\\[::\\]", NULL};
    scoped_text char *base = text_format("http://localhost:%d%s", request->port, request->target);
    scoped_buffer struct buffer host = {0}, port = {0}, path = {0};
    CURLU *url = must(curl_url());
    if (curl_url_set(url, CURLUPART_URL, base, 0) == CURLUE_OK &&
        curl_url_set(url, CURLUPART_URL, location, 0) == CURLUE_OK) {
        append_part(&host, url, "", CURLUPART_HOST);
        append_part(&port, url, "", CURLUPART_PORT);
        append_part(&path, url, "", CURLUPART_PATH);
    }
    bool same = host.len && port.len && path.len && header_is_among(host.data, hosts) &&
                strtol(port.data, NULL, 10) == request->port && stays_below(path.data);
    if (same) {
        buffer_printf(out, "%s%s", request->prefix ? request->prefix : "", path.data);
        append_part(out, url, "?", CURLUPART_QUERY);
        append_part(out, url, "#", CURLUPART_FRAGMENT);
    }
    curl_url_cleanup(url);
    return same;
}

/* A client that follows a redirect from the gateway's origin takes its key along, so it must not be led off the port.
 */
static void add_location(struct buffer *out, const struct port_request *request, const char *location) {
    scoped_buffer struct buffer resolved = {0};
    /* Only one is kept, since each could grow to the size of the request's target. */
    if (headers_find(out, "Location"))
        return;
    if (resolve_location(&resolved, request, location))
        headers_add(out, "Location", resolved.data);
    else
        headers_add(out, request->prefix ? "X-Sandfleet-Location" : "Location", location);
}

/* Without a Domain, a cookie is for this host alone. The first item is the cookie itself, whatever its name. */
static void add_cookie(struct buffer *out, const char *cookie) {
    struct piece first = {cookie, strcspn(cookie, ";")};
    scoped_buffer struct buffer kept = {0};
    if (!first.len || memmem(first.data, first.len, GRANT_COOKIE, strlen(GRANT_COOKIE)))
        return;
    buffer_append(&kept, first.data, first.len);
    header_append_without(&kept, cookie + first.len, ';', "Domain", "Domain");
    headers_add(out, "Set-Cookie", kept.data);
}

void headers_filter_response(struct buffer *out, const struct port_request *request, const struct buffer *headers) {
    const char *connection = headers_find(headers, "Connection");
    scoped_buffer struct buffer caching = {0};
    /* Forbid shared caches, which would serve the response without checking who is asking. */
    buffer_printf(&caching, request->prefix ? "no-store" : "private");
    FOR_HEADERS(headers, name, value) {
        if (!*value || header_is_hop_by_hop(name, connection) || header_is_among(name, not_for_clients) ||
            (request->prefix && header_is_among(name, only_for_own_origin)))
            continue;
        if (strcasecmp(name, "Location") == 0)
            add_location(out, request, value);
        else if (strcasecmp(name, "Set-Cookie") == 0)
            add_cookie(out, value);
        else if (strcasecmp(name, "Cache-Control") == 0)
            header_append_without(&caching, value, ',', "public", "s-maxage");
        else
            headers_add(out, name, value);
    }
    headers_add(out, "Cache-Control", caching.data);
    headers_add(out, "Via", "1.1 sandfleet");
    headers_add(out, "X-Accel-Buffering", "no");
    if (request->prefix) {
        headers_add(out, "Content-Security-Policy", "sandbox");
        headers_add(out, "X-Content-Type-Options", "nosniff");
    }
}
