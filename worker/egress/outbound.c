#include "worker/egress/outbound.h"

#include <curl/curl.h>

#include "common/base/memory.h"
#include "worker/egress/addresses.h"

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

const char *outbound_proxy(const struct settings *settings) {
    static const char *const names[] = {"https_proxy", "HTTPS_PROXY", "http_proxy", "all_proxy", "ALL_PROXY"};
    const char *proxy = settings->egress.proxy;
    for (size_t i = 0; !proxy && i < COUNT_OF(names); i++)
        proxy = variable(names[i]);
    return proxy && strcmp(proxy, "none") != 0 ? proxy : NULL;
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
    if (proxy && (settings->egress.proxy || settings->allowed_hosts.count) && !is_proxy_url(proxy))
        return error_set(err, ERROR_INVALID, "%s: expected a URL of http, https, socks5 or socks5h",
                         settings->egress.proxy ? "--egress-proxy" : "https_proxy, http_proxy or all_proxy");
    return 0;
}

bool outbound_needs_addresses(const struct settings *settings, const struct destination *destination) {
    return !destination->upstream && (destination->host.is_address || !settings->egress.proxy_resolves);
}

struct duplex *outbound_dial(uv_loop_t *loop, const struct settings *settings, const struct destination *destination,
                             const struct address *addresses, size_t count, const struct duplex_hooks *hooks,
                             void *arg) {
    const struct upstream *upstream = destination->upstream;
    struct duplex_target target = {.proxy = upstream && upstream->is_plain ? NULL : outbound_proxy(settings)};
    if (upstream) {
        target.url = upstream->origin;
        target.ca_file = upstream->ca_file ? upstream->ca_file : variable("SSL_CERT_FILE");
        return duplex_dial_target(loop, &target, hooks, arg);
    }
    scoped_text char *url = text_format("http://%s:%d", destination->host.name, destination->host.port);
    scoped_buffer struct buffer checked = {0};
    for (int late = 0; late <= 1; late++) /* A proxy is told only the first, and may lack IPv6. */
        for (size_t i = 0; i < count; i++)
            if (late == (target.proxy && addresses[i].any.sa_family == AF_INET6))
                buffer_printf(&checked, "%s%s", checked.len ? "," : "", address_to_host(&addresses[i]).name);
    target.url = url;
    target.addresses = checked.data;
    target.port = destination->host.port;
    target.ignores_no_proxy = !count; /* Or libcurl would dial an address that nobody has checked. */
    return duplex_dial_target(loop, &target, hooks, arg);
}
