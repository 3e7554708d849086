/* Forwarded ports for browsers. A key's holder asks for a link to the port's own origin. Opening it turns the grant in
 * it into a cookie, which admits the browser to that origin. No other route of the gateway is served there. */
#include <string.h>

#include "common/base/clock.h"
#include "common/base/text.h"
#include "common/net/http/headers.h"
#include "worker/gateway/ports/grants.h"
#include "worker/gateway/request.h"

#define ENTER_PATH "/.sandfleet/enter"
#define TTL_DEFAULT_S 3600
#define TTL_MAX_S 86400
/* How many cookies with the grant's name are tried. On plain HTTP, a sibling origin can set cookies of that name
 * too. */
#define COOKIES_MAX 8

/* DOMAIN or DOMAIN:PORT, from --ports-origin. NULL if that is not valid. */
static const char *stated_authority(const char *origin) {
    const char *plain = text_after(origin, "http://*."), *authority = plain ? plain : text_after(origin, "https://*.");
    if (!authority)
        return NULL;
    const char *end = authority + strspn(authority, "abcdefghijklmnopqrstuvwxyz0123456789.-");
    size_t digits = *end == ':' ? strspn(end + 1, "0123456789") : 0;
    return end > authority && !end[digits ? digits + 1 : 0] ? authority : NULL;
}

int browser_check_settings(const struct settings *settings, struct error *err) {
    if (settings->ports_origin && !stated_authority(settings->ports_origin))
        return error_set(
            err, ERROR_INVALID,
            "--ports-origin: expected https://*.DOMAIN or http://*.DOMAIN, in lower case, and maybe :PORT");
    return 0;
}

static bool is_secure(const struct settings *settings) {
    return settings->ports_origin ? text_after(settings->ports_origin, "https:") != NULL : settings->tls_cert != NULL;
}

static const char *scheme(const struct settings *settings) {
    return is_secure(settings) ? "https://" : "http://";
}

static bool is_under(const char *host, const char *wanted) {
    const char *dot = host ? strchr(host, '.') : NULL;
    size_t len = strcspn(wanted, ":");
    return dot && strcspn(dot + 1, ":") == len && strncasecmp(dot + 1, wanted, len) == 0;
}

bool browser_is_under_ports_origin(const struct request *request) {
    const char *origin = request->gateway->settings->ports_origin;
    return origin && is_under(exchange_header(request->exchange, "Host"), stated_authority(origin));
}

bool browser_is_at_port_origin(const struct request *request) {
    const char *host = exchange_header(request->exchange, "Host"), *origin = request->gateway->settings->ports_origin;
    return host && grant_label_len(host) && is_under(host, origin ? stated_authority(origin) : "localhost");
}

/* A browser sends a port's cookie with the requests of sibling origins too, and a gateway with no keys needs none. */
bool browser_check_site(struct request *request) {
    const char *site = exchange_header(request->exchange, "Sec-Fetch-Site");
    const char *mode = exchange_header(request->exchange, "Sec-Fetch-Mode");
    if (!site || strcmp(site, "same-origin") == 0 || strcmp(site, "none") == 0 ||
        (mode && strcmp(mode, "navigate") == 0 && strcmp(exchange_method(request->exchange), "GET") == 0))
        return true;
    exchange_fail(request->exchange, 403, "Forbidden", "a page of another origin may only link to a port");
    return false;
}

static bool read_grant(const struct request *request, const char *text, struct grant *grant) {
    const struct gateway *gateway = request->gateway;
    return text && grant_read(grant, text, exchange_header(request->exchange, "Host"), gateway->keys,
                              &gateway->anyone_in_browser, clock_wall_ms() / 1000);
}

static const char *cookie_name(const struct request *request) {
    return is_secure(request->gateway->settings) ? GRANT_SECURE_COOKIE "=" : GRANT_COOKIE "=";
}

static bool read_cookie(const struct request *request, struct grant *grant) {
    scoped_buffer struct buffer headers = {0};
    exchange_list_headers(request->exchange, &headers);
    size_t tried = 0;
    FOR_HEADERS(&headers, name, value) {
        for (const char *at = strcasecmp(name, "Cookie") == 0 ? value : ""; *at; at += strcspn(at, ";")) {
            at += strspn(at, "; ");
            const char *rest = text_after(at, cookie_name(request));
            scoped_text char *text = rest && tried++ < COOKIES_MAX ? memory_copy(rest, strcspn(rest, ";")) : NULL;
            if (read_grant(request, text, grant))
                return true;
        }
    }
    return false;
}

/* The redirect takes the grant out of the address before a page can read it there. A service worker that this origin
 * installed earlier still sees it, and so learns a grant to its own port. */
static void enter(struct request *request, const char *text, const struct grant *grant) {
    scoped_text char *cookie = text_format("%s%s; Path=/; Max-Age=%lld; HttpOnly; SameSite=Lax%s", cookie_name(request),
                                           text, (long long)(grant->expires_s - clock_wall_ms() / 1000),
                                           is_secure(request->gateway->settings) ? "; Secure" : "");
    exchange_add_header(request->exchange, "Set-Cookie", cookie);
    exchange_add_header(request->exchange, "Location", "/");
    exchange_add_header(request->exchange, "Referrer-Policy", "no-referrer");
    exchange_respond(request->exchange, 303, NULL, "", 0);
}

bool browser_authenticate(struct request *request) {
    struct exchange *exchange = request->exchange;
    const char *origin = exchange_header(exchange, "Origin"), *text = exchange_query(exchange, "grant");
    scoped_text char *own = text_format("%s%s", scheme(request->gateway->settings), exchange_header(exchange, "Host"));
    bool entering = strcmp(exchange_path(exchange), ENTER_PATH) == 0;
    struct grant grant;
    if (origin && strcasecmp(origin, own) != 0) {
        exchange_fail(exchange, 403, "Forbidden", "requests from that Origin are not allowed");
        return false;
    }
    if (!(entering ? read_grant(request, text, &grant) : read_cookie(request, &grant))) {
        exchange_fail(exchange, 401, "Unauthorized",
                      "this port needs a link that has not expired; POST /v1/sessions/{session}/ports gives one");
        return false;
    }
    request->identity = grant.identity;
    request->name = grant.session;
    request->port = grant.port;
    if (entering)
        enter(request, text, &grant);
    return !entering;
}

/* Browsers resolve every name under `localhost` to loopback. */
char *browser_ports_authority(const struct request *request) {
    const char *origin = request->gateway->settings->ports_origin, *host = exchange_header(request->exchange, "Host");
    if (origin)
        return text_copy(stated_authority(origin));
    if (!host || !authority_is_loopback(host))
        return NULL;
    const char *colon = strrchr(host, ':');
    return text_format("localhost%s", colon && !strchr(colon, ']') ? colon : "");
}

static void make_link(struct request *request, json_t *body) {
    struct gateway *gateway = request->gateway;
    int64_t port = value_get_int(body, "port", 0);
    int64_t ttl_s = value_get(body, "ttl_s") ? value_get_int(body, "ttl_s", 0) : TTL_DEFAULT_S;
    scoped_text char *authority = browser_ports_authority(request);
    if (port < 1 || port > UINT16_MAX || ttl_s < 1 || ttl_s > TTL_MAX_S ||
        json_object_size(body) != (json_object_get(body, "ttl_s") ? 2 : 1)) {
        exchange_fail(request->exchange, 400, "BadRequest",
                      "the fields are port, a whole number from 1 to 65535, and maybe ttl_s, one from 1 to %d",
                      TTL_MAX_S);
        return;
    }
    if (!authority) {
        exchange_fail(request->exchange, 501, "NoPortsOrigin",
                      "this needs a gateway that was started with --ports-origin");
        return;
    }
    struct grant grant = {gateway->keys->count ? request->identity : &gateway->anyone_in_browser, request->name,
                          (int)port, (clock_wall_ms() + 999) / 1000 + ttl_s};
    char expires[CLOCK_TEXT_SIZE];
    clock_format(expires, grant.expires_s * 1000);
    scoped_text char *label = grant_label(&grant);
    scoped_text char *text = grant_write(&grant);
    scoped_text char *origin = text_format("%s%s.%s", scheme(gateway->settings), label, authority);
    scoped_text char *url = text_format("%s" ENTER_PATH "?grant=%s", origin, text);
    scoped_json json_t *link = value_pack("{ssssss}", "url", url, "origin", origin, "expires_at", expires);
    request_send(request, 200, link);
}

void route_link_port(struct request *request) {
    request_read(request, make_link);
}
