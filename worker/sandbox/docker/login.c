#include "worker/sandbox/docker/login.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/value.h"

struct registry {
    const char *key;  /* Under which `docker login` saves it. */
    const char *host; /* With its port, if it has one. */
    bool is_default;
};

/* The host and port of an address, which may also have a scheme and a path. To be freed. */
static char *host_of(const char *address) {
    const char *scheme_end = strstr(address, "://"), *host = scheme_end ? scheme_end + 3 : address;
    return memory_copy(host, strcspn(host, "/"));
}

/* The default registry also goes by its domain, which is its host without the first label. */
static bool names_registry(const char *address, const struct registry *registry) {
    scoped_text char *host = host_of(address);
    const char *dot = strchr(registry->host, '.');
    return strcmp(host, registry->host) == 0 || (registry->is_default && dot && strcmp(host, dot + 1) == 0);
}

/* The value under the registry's own key, or else under the first other key that names it. */
static json_t *find_entry(json_t *map, const struct registry *registry) {
    json_t *entry = value_get(map, registry->key);
    if (entry)
        return entry;
    const char *key;
    json_object_foreach (map, key, entry)
        if (names_registry(key, registry))
            return entry;
    return NULL;
}

/* Fills in `login` with the fields that the engine takes. As for Docker, `auth` beats `username` and `password`. */
static int read_entry(const json_t *entry, json_t *login, struct error *why) {
    static const char *const fields[] = {"username", "password", "identitytoken", "registrytoken"};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (json_string_length(value_get(entry, fields[i])))
            json_object_set(login, fields[i], value_get(entry, fields[i]));
    const char *encoded = value_get_text(entry, "auth");
    if (!encoded || !*encoded)
        return 0;
    scoped_buffer struct buffer pair = {0};
    const char *colon = base64_decode(&pair, encoded, strlen(encoded)) && pair.data ? strchr(pair.data, ':') : NULL;
    if (!colon)
        return error_set(why, ERROR_INVALID,
                         "the registry's `auth` in Docker's config.json is not USER:PASSWORD in base64");
    json_object_set_new(login, "username", value_text(pair.data, (size_t)(colon - pair.data)));
    json_object_set_new(login, "password", value_text(colon + 1, strlen(colon + 1)));
    return 0;
}

static char *encode_header(const json_t *login) {
    scoped_text char *text = must(json_dumps(login, JSON_COMPACT));
    struct buffer header = {0};
    buffer_printf(&header, "X-Registry-Auth: ");
    base64_encode(&header, text, strlen(text));
    for (char *at = header.data; (at = strpbrk(at, "+/"));) /* The engine reads the alphabet for URLs. */
        *at = *at == '+' ? '-' : '_';
    return header.data;
}

static char *header_for(const json_t *config, const struct registry *registry, struct error *why) {
    const json_t *entry = find_entry(value_get(config, "auths"), registry);
    scoped_json json_t *login = must(json_object());
    if (read_entry(entry, login, why) < 0)
        return NULL;
    if (json_object_size(login)) {
        json_object_set_new(login, "serveraddress", value_text(registry->key, strlen(registry->key)));
        return encode_header(login);
    }
    /* `docker login` leaves an empty entry for a login that it has put in the `credsStore`. */
    if (find_entry(value_get(config, "credHelpers"), registry) || (entry && value_get(config, "credsStore")))
        error_set(why, ERROR_INVALID, "the registry's login is in a credential helper, which the worker does not run");
    else if (entry)
        error_set(why, ERROR_INVALID, "the registry's entry in Docker's config.json has no password or token");
    return NULL;
}

char *docker_login_header(const char *config, size_t len, const char *image, const char *default_registry,
                          struct error *why) {
    if (len == 0)
        return NULL;
    scoped_json json_t *parsed = len <= LOGIN_CONFIG_MAX_BYTES ? json_loadb(config, len, 0, NULL) : NULL;
    if (!json_is_object(parsed)) {
        error_set(why, ERROR_INVALID, "Docker's config.json is not JSON for a map of at most %zu bytes",
                  LOGIN_CONFIG_MAX_BYTES);
        return NULL;
    }
    scoped_text char *default_host = host_of(default_registry), *first = memory_copy(image, strcspn(image, "/"));
    struct registry registry = {default_registry, default_host, true};
    bool has_host = strchr(image, '/') && (strpbrk(first, ".:") || strcmp(first, "localhost") == 0);
    if (has_host && !names_registry(first, &registry))
        registry = (struct registry){first, first, false};
    return header_for(parsed, &registry, why);
}
