#include "common/net/redis/url.h"

#include <curl/curl.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"

static const struct scheme {
    const char *prefix;
    bool tls, sentinel, local;
} schemes[] = {
    {.prefix = "redis://"},
    {"rediss://", .tls = true},
    {"redis+sentinel://", .sentinel = true},
    {"rediss+sentinel://", .tls = true, .sentinel = true},
    {"unix://", .local = true},
    {"redis+unix://", .local = true},
};

static char *unescape(const char *text) {
    char *value = must(curl_easy_unescape(NULL, text, 0, NULL)), *copy = text_copy(value);
    curl_free(value);
    return copy;
}

/* libcurl's own decoding refuses a control character, which would look as if the part were absent. */
static char *part(CURLU *parsed, CURLUPart which, bool decode) {
    char *found = NULL, *copy = NULL;
    if (curl_url_get(parsed, which, &found, 0) == CURLUE_OK && *found)
        copy = decode ? unescape(found) : text_copy(found);
    curl_free(found);
    return copy;
}

static int read_query(struct redis_url *url, char *query, struct error *err) {
    const struct {
        const char *prefix;
        char **value;
    } known[] = {{"db=", &url->db},
                 {"ssl_ca_certs=", &url->ca_file},
                 {"ssl_certfile=", &url->cert_file},
                 {"ssl_keyfile=", &url->key_file},
                 {"sentinel_user=", &url->sentinel_user},
                 {"sentinel_password=", &url->sentinel_password}};
    for (char *pair; (pair = strsep(&query, "&"));) {
        size_t i = 0;
        while (i < COUNT_OF(known) && strncmp(pair, known[i].prefix, strlen(known[i].prefix)) != 0)
            i++;
        if (i == COUNT_OF(known))
            return error_set(err, ERROR_INVALID,
                             "its query may hold only db, ssl_ca_certs, ssl_certfile, ssl_keyfile, "
                             "sentinel_user and sentinel_password");
        free(*known[i].value);
        *known[i].value = unescape(pair + strlen(known[i].prefix));
    }
    return 0;
}

bool redis_address_set(struct redis_address *address, const char *host, size_t host_len, long long port) {
    if (!host_len || host_len >= sizeof address->host || port < 1 || port > 65535)
        return false;
    for (size_t i = 0; i < host_len; i++)
        if ((unsigned char)host[i] <= ' ')
            return false;
    (void)snprintf(address->host, sizeof address->host, "%.*s", (int)host_len, host);
    (void)snprintf(address->port, sizeof address->port, "%hu", (unsigned short)port);
    return true;
}

bool redis_address_equals(const struct redis_address *a, const struct redis_address *b) {
    return strcmp(a->host, b->host) == 0 && strcmp(a->port, b->port) == 0;
}

static void free_parsed(CURLU **parsed) {
    curl_url_cleanup(*parsed);
}

#define scoped_url __attribute__((cleanup(free_parsed)))

/* libcurl's parser takes exactly one host. */
static CURLU *parse(const char *login, const char *host, const char *rest, struct error *err) {
    scoped_text char *whole = text_format("redis://%s%s%s", login, host, rest);
    CURLU *parsed = must(curl_url());
    CURLUcode code = curl_url_set(parsed, CURLUPART_URL, whole, CURLU_NON_SUPPORT_SCHEME | CURLU_ALLOW_SPACE);
    if (!code)
        return parsed;
    error_set(err, ERROR_INVALID, "%s", curl_url_strerror(code));
    curl_url_cleanup(parsed);
    return NULL;
}

static int read_address(struct redis_address *address, const char *text, long usual_port, struct error *err) {
    if (!*text)
        return error_set(err, ERROR_INVALID, "it names no host");
    scoped_url CURLU *parsed = parse("", text, "", err);
    if (!parsed)
        return -1;
    scoped_text char *host = part(parsed, CURLUPART_HOST, false), *zone = part(parsed, CURLUPART_ZONEID, false);
    scoped_text char *port = part(parsed, CURLUPART_PORT, false);
    if (!host)
        return error_set(err, ERROR_INVALID, "it names no host");
    scoped_text char *bare =
        host[0] == '[' ? text_format("%.*s%s%s", (int)strlen(host) - 2, host + 1, zone ? "%" : "", zone ? zone : "")
                       : text_copy(host);
    long number = port ? strtol(port, NULL, 10) : usual_port;
    if (!number)
        return error_set(err, ERROR_INVALID, "its port must be from 1 to 65535");
    if (!redis_address_set(address, bare, strlen(bare), number))
        return error_set(err, ERROR_INVALID, "a host must have at most 255 characters, and no space");
    return 0;
}

static int read_hosts(struct redis_url *url, char *hosts, bool sentinel, struct error *err) {
    for (const char *host; (host = strsep(&hosts, ","));) {
        if (url->address_count == REDIS_URL_MAX_HOSTS)
            return error_set(err, ERROR_INVALID, "it may name at most %d hosts", REDIS_URL_MAX_HOSTS);
        if (read_address(&url->addresses[url->address_count++], host, sentinel ? 26379 : 6379, err) < 0)
            return -1;
    }
    return 0;
}

static int read_path(struct redis_url *url, const char *path, const struct scheme *scheme, struct error *err) {
    const char *rest = path ? path + 1 : "";
    if (scheme->local) {
        url->address_count = 1;
        url->path = *rest ? unescape(path) : NULL;
        return url->path ? 0 : error_set(err, ERROR_INVALID, "it names no socket");
    }
    if (scheme->sentinel) {
        size_t len = strcspn(rest, "/");
        if (!len)
            return error_set(err, ERROR_INVALID, "it must end with /NAME, the Sentinels' name for the primary");
        scoped_text char *name = memory_copy(rest, len);
        url->primary_name = unescape(name);
        rest += len + (rest[len] == '/');
    }
    url->db = *rest ? unescape(rest) : NULL;
    return 0;
}

static int check_parts(const struct redis_url *url, struct error *err) {
    if (url->db && (!*url->db || url->db[strspn(url->db, "0123456789")]))
        return error_set(err, ERROR_INVALID, "its database must be a number");
    if (url->user && !url->password)
        return error_set(err, ERROR_INVALID, "it has a user but no password; a password alone follows a colon");
    if (!url->tls && (url->ca_file || url->cert_file || url->key_file))
        return error_set(err, ERROR_INVALID, "certificates need rediss%s://", url->primary_name ? "+sentinel" : "");
    if (url->sentinel_user && !url->sentinel_password)
        return error_set(err, ERROR_INVALID, "it has a sentinel_user but no sentinel_password");
    if (url->sentinel_password && !url->primary_name)
        return error_set(err, ERROR_INVALID, "sentinel_password needs redis+sentinel://");
    return 0;
}

int redis_url_parse(struct redis_url *url, const char *text, struct error *err) {
    *url = (struct redis_url){0};
    const struct scheme *scheme = schemes;
    while (strncasecmp(text, scheme->prefix, strlen(scheme->prefix)) != 0)
        if (++scheme == schemes + COUNT_OF(schemes))
            return error_set(
                err, ERROR_INVALID,
                "it must begin with redis://, rediss://, redis+sentinel://, rediss+sentinel:// or unix://");
    url->tls = scheme->tls;
    const char *rest = text + strlen(scheme->prefix);
    if (strchr(rest, '#')) /* What is before it could pass for a host and a port. */
        return error_set(err, ERROR_INVALID, "a # in it must be written %%23");
    if (strstr(rest, "%00"))
        return error_set(err, ERROR_INVALID, "it cannot hold a NUL");
    size_t authority_len = strcspn(rest, "/?");
    const char *at = memrchr(rest, '@', authority_len);
    size_t login_len = at ? (size_t)(at - rest) + 1 : 0;
    scoped_text char *login = memory_copy(rest, login_len);
    scoped_text char *hosts = memory_copy(rest + login_len, authority_len - login_len);
    if (scheme->local && *hosts)
        return error_set(err, ERROR_INVALID, "a socket's path must be absolute");
    if (!scheme->local && read_hosts(url, hosts, scheme->sentinel, err) < 0)
        return -1;
    scoped_url CURLU *parsed = parse(login, "host", rest + authority_len, err);
    if (!parsed)
        return -1;
    url->user = part(parsed, CURLUPART_USER, true);
    url->password = part(parsed, CURLUPART_PASSWORD, true);
    scoped_text char *path = part(parsed, CURLUPART_PATH, false), *query = part(parsed, CURLUPART_QUERY, false);
    return read_path(url, path, scheme, err) < 0 || read_query(url, query, err) < 0 ? -1 : check_parts(url, err);
}

void redis_url_clear(struct redis_url *url) {
    char *parts[] = {url->path,          url->primary_name,      url->user, url->password,
                     url->sentinel_user, url->sentinel_password, url->db,   url->ca_file,
                     url->cert_file,     url->key_file};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        free(parts[i]);
    *url = (struct redis_url){0};
}
