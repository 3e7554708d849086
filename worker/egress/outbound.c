#include "worker/egress/outbound.h"

#include <curl/curl.h>
#include <openssl/ssl.h>

#include "common/base/environment.h"
#include "common/base/memory.h"
#include "worker/egress/addresses.h"

const char *outbound_proxy(const struct settings *settings) {
    static const char *const names[] = {"https_proxy", "HTTPS_PROXY", "http_proxy", "all_proxy", "ALL_PROXY"};
    const char *proxy = settings->egress.proxy;
    for (size_t i = 0; !proxy && i < COUNT_OF(names); i++)
        proxy = env_get(names[i]);
    return proxy && strcmp(proxy, "none") != 0 ? proxy : NULL;
}

static bool has_scheme(const char *url, const char *scheme) {
    return url && strncasecmp(url, scheme, strlen(scheme)) == 0;
}

/* libcurl would otherwise quote the URL, with its password, in the error of each dial. */
static bool is_proxy_url(const char *text) {
    static const char *const schemes[] = {"http", "https", "socks5", "socks5h", NULL};
    CURLU *url = must(curl_url());
    char *scheme = NULL;
    bool valid = curl_url_set(url, CURLUPART_URL, text, CURLU_NON_SUPPORT_SCHEME | CURLU_GUESS_SCHEME) == CURLUE_OK &&
                 curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK && header_is_among(scheme, schemes);
    curl_free(scheme);
    curl_url_cleanup(url);
    return valid;
}

int outbound_check(const struct settings *settings, struct error *err) {
    const char *proxy = outbound_proxy(settings);
    if (!proxy && settings->egress.proxy_resolves)
        return error_set(err, ERROR_INVALID, "--egress-proxy-resolves needs --egress-proxy");
    /* With socks5, libcurl resolves names itself, and nothing would check the addresses. */
    if (settings->egress.proxy_resolves && has_scheme(proxy, "socks5:"))
        return error_set(err, ERROR_INVALID, "--egress-proxy-resolves needs socks5h in place of socks5");
    if (proxy && (settings->egress.proxy || settings->allowed_hosts.count) && !is_proxy_url(proxy))
        return error_set(err, ERROR_INVALID, "%s: expected a URL of http, https, socks5 or socks5h",
                         settings->egress.proxy ? "--egress-proxy" : "https_proxy, http_proxy or all_proxy");
    return 0;
}

static const char *proxy_for(const struct settings *settings, const struct upstream *upstream) {
    return upstream && upstream->is_plain ? NULL : outbound_proxy(settings);
}

const struct host *outbound_host_to_resolve(const struct settings *settings, const struct destination *destination) {
    if (destination->upstream)
        return proxy_for(settings, destination->upstream) ? NULL : &destination->upstream->server;
    return destination->host.is_address || !settings->egress.proxy_resolves ? &destination->host : NULL;
}

static void trust(void *ssl_context, void *authorities) {
    SSL_CTX_set1_verify_cert_store(ssl_context, authorities);
}

struct duplex *outbound_dial(uv_loop_t *loop, const struct settings *settings, const struct destination *destination,
                             const struct address *addresses, size_t count, const struct duplex_hooks *hooks,
                             void *arg) {
    const struct upstream *upstream = destination->upstream;
    const struct host *host = upstream ? &upstream->server : &destination->host;
    struct duplex_target target = {.proxy = proxy_for(settings, upstream)};
    if (upstream && has_scheme(target.proxy, "https:")) { /* libcurl would apply `trust` to the proxy too. */
        target.ca_file = upstream->ca_file;
    } else if (upstream && upstream->authorities) {
        target.prepare_tls = trust;
        target.tls_arg = upstream->authorities;
    }
    scoped_text char *url =
        upstream ? text_copy(upstream->origin) : text_format("http://%s:%d", host->name, host->port);
    scoped_buffer struct buffer checked = {0};
    /* With a proxy, IPv6 addresses go last: the proxy is given only the first address, and may lack IPv6. */
    for (int late = 0; late <= 1; late++)
        for (size_t i = 0; i < count; i++)
            if (late == (target.proxy && addresses[i].any.sa_family == AF_INET6))
                buffer_printf(&checked, "%s%s", checked.len ? "," : "", address_to_host(&addresses[i]).name);
    target.url = url;
    target.addresses = checked.data;
    target.port = host->port;
    /* Otherwise libcurl would dial an address that nobody has checked. */
    target.ignores_no_proxy = !count && !upstream;
    return duplex_dial_target(loop, &target, hooks, arg);
}
