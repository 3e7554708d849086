#include "worker/egress/upstreams.h"

#include <curl/curl.h>
#include <openssl/x509_vfy.h>
#include <unistd.h>

#include "common/base/environment.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/base/text_file.h"
#include "common/net/http/headers.h"

/* A new string, or NULL if the URL lacks that part. */
static char *part_of(CURLU *url, CURLUPart part) {
    char *text = NULL;
    char *copy = curl_url_get(url, part, &text, CURLU_NO_DEFAULT_PORT) == CURLUE_OK ? text_copy(text) : NULL;
    curl_free(text);
    return copy;
}

static bool is_loopback(const struct host *host) {
    return host->is_address ? text_after(host->name, "127.") || strcmp(host->name, "[::1]") == 0
                            : strcmp(host->name, "localhost") == 0;
}

static int read_parts(struct upstream *upstream, CURLU *url, struct error *err) {
    scoped_text char *scheme = part_of(url, CURLUPART_SCHEME), *name = part_of(url, CURLUPART_HOST);
    scoped_text char *port = part_of(url, CURLUPART_PORT), *query = part_of(url, CURLUPART_QUERY);
    struct host host;
    upstream->path = part_of(url, CURLUPART_PATH);
    upstream->is_plain = scheme && strcmp(scheme, "http") == 0;
    if (!scheme || !name || !upstream->path || (!upstream->is_plain && strcmp(scheme, "https") != 0) || query ||
        !host_parse(&host, name, strlen(name)))
        return error_set(err, ERROR_INVALID, "must be https://HOST[:PORT][/PATH], with no query");
    if (upstream->is_plain && !is_loopback(&host))
        return error_set(err, ERROR_INVALID, "must be https, unless it is on the worker's loopback");
    for (size_t len = strlen(upstream->path); len && upstream->path[len - 1] == '/';)
        upstream->path[--len] = '\0';
    host.port = port ? (int)strtol(port, NULL, 10) : upstream->is_plain ? 80 : 443;
    upstream->server = host;
    upstream->origin = text_format("%s://%s%s%s", scheme, host.name, port ? ":" : "", port ? port : "");
    upstream->authority = upstream->origin + strlen(scheme) + strlen("://");
    return 0;
}

/* NULL unless it is text with no control character. */
static const char *line_of(const json_t *value) {
    const char *text = value_is_text(value) ? json_string_value(value) : NULL;
    return text && strlen(text) == json_string_length(value) && http_is_field_value(text) ? text : NULL;
}

static int read_url(struct upstream *upstream, const char *text, struct error *err) {
    CURLU *url = must(curl_url());
    int status = text && curl_url_set(url, CURLUPART_URL, text, CURLU_DISALLOW_USER) == CURLUE_OK
                     ? read_parts(upstream, url, err)
                     : error_set(err, ERROR_INVALID, "must be a URL, with no user or password: those go in headers");
    curl_url_cleanup(url);
    return status < 0 ? error_wrap(err, "url") : 0;
}

static int read_headers(struct upstream *upstream, json_t *headers, struct error *err) {
    const char *name;
    const json_t *value;
    if (headers && !json_is_object(headers))
        return error_set(err, ERROR_INVALID, "headers: must be a map");
    json_object_foreach (headers, name, value) {
        if (!http_is_token(name))
            return error_set(err, ERROR_INVALID, "headers: a key is not a header's name");
        if (header_is_hop_by_hop(name, NULL) || strcasecmp(name, "Host") == 0)
            return error_set(err, ERROR_INVALID, "headers: the worker sets %s itself", name);
        if (!line_of(value) || !*line_of(value))
            return error_set(err, ERROR_INVALID, "headers: %s must be one line of text", name);
        headers_add(&upstream->headers, name, line_of(value));
    }
    return 0;
}

static int read_upstream(struct upstream *upstream, const char *name, json_t *fields, struct error *err) {
    scoped_text char *address = text_format("%s" UPSTREAM_SUFFIX ":80", name);
    if (!host_parse(&upstream->host, address, strlen(address)) || !text_after(upstream->host.name, name))
        return error_set(err, ERROR_INVALID, "its name must be a host's name, in lower case");
    const json_t *url = json_object_get(fields, "url"), *ca_file = json_object_get(fields, "ca_file");
    json_t *headers = json_object_get(fields, "headers");
    if (!url || json_object_size(fields) != 1U + !!headers + !!ca_file)
        return error_set(err, ERROR_INVALID, "must be a map of url, and optionally headers and ca_file");
    if (ca_file && (!line_of(ca_file) || access(line_of(ca_file), R_OK) < 0))
        return error_set(err, ERROR_INVALID, "ca_file: must be the path of a readable file");
    text_replace(&upstream->ca_file, line_of(ca_file));
    return read_url(upstream, line_of(url), err) < 0 ? -1 : read_headers(upstream, headers, err);
}

int upstreams_parse(struct upstreams *all, const char *json, size_t len, struct error *err) {
    json_error_t problem; /* Only the line number is reported, since the text could quote a secret. */
    scoped_json json_t *map = json_loadb(json, len, JSON_REJECT_DUPLICATES, &problem);
    *all = (struct upstreams){0};
    if (!map)
        return error_set(err, ERROR_INVALID, "line %d is not valid JSON, or repeats a key", problem.line);
    if (!json_is_object(map))
        return error_set(err, ERROR_INVALID, "it must be a map of names to upstreams");
    all->items = memory_zeroed((json_object_size(map) + 1) * sizeof *all->items);
    const char *name;
    json_t *fields;
    json_object_foreach (map, name, fields)
        if (read_upstream(&all->items[all->count++], name, fields, err) < 0)
            return error_wrap(err, "%.64s", http_is_token(name) ? name : "an upstream");
    return 0;
}

static int load_authorities(struct upstream *upstream, struct error *err) {
    const char *usual = env_get("SSL_CERT_FILE");
    if (!upstream->ca_file && usual)
        upstream->ca_file = text_copy(usual);
    if (!upstream->ca_file || upstream->is_plain)
        return 0;
    upstream->authorities = must(X509_STORE_new());
    X509_STORE_set_flags(upstream->authorities, X509_V_FLAG_PARTIAL_CHAIN); /* As libcurl does. */
    if (!X509_STORE_load_file(upstream->authorities, upstream->ca_file))
        return error_set(err, ERROR_INVALID, "%s: %s holds no certificates", upstream->host.name, upstream->ca_file);
    return 0;
}

int upstreams_read(struct upstreams *all, const char *path, struct error *err) {
    scoped_buffer struct buffer text = {0};
    *all = (struct upstreams){0};
    bool valid = !path || (text_file_read(path, UPSTREAMS_MAX_BYTES, &text, err) == 0 &&
                           upstreams_parse(all, text.len ? text.data : "", text.len, err) == 0);
    for (size_t i = 0; valid && i < all->count; i++)
        valid = load_authorities(&all->items[i], err) == 0;
    return valid ? 0 : error_wrap(err, "--upstreams-file");
}

const struct upstream *upstreams_find(const struct upstreams *all, const char *host_name) {
    for (size_t i = 0; i < all->count; i++)
        if (strcmp(all->items[i].host.name, host_name) == 0)
            return &all->items[i];
    return NULL;
}

void upstreams_clear(struct upstreams *all) {
    for (size_t i = 0; i < all->count; i++) {
        free(all->items[i].origin);
        free(all->items[i].path);
        free(all->items[i].ca_file);
        X509_STORE_free(all->items[i].authorities);
        buffer_free(&all->items[i].headers);
    }
    free(all->items);
    *all = (struct upstreams){0};
}
