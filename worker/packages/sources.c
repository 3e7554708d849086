#include "worker/packages/sources.h"

#include <string.h>
#include <sys/stat.h>

#include "common/base/base64.h"
#include "common/base/environment.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/offload/fetch.h"
#include "worker/offload/ini.h"

static void add_path(struct text_list *paths, const char *folder, size_t len, const char *name) {
    scoped_text char *path = text_format("%.*s%s", (int)len, folder, name);
    text_list_add(paths, path, strlen(path));
}

/* As pip reads them: a later one wins. */
static struct text_list pip_files(void) {
    struct text_list paths = {0};
    const char *named = env_get("PIP_CONFIG_FILE"), *home = env_get("HOME"), *own = env_get("XDG_CONFIG_HOME");
    if (named && strcmp(named, "/dev/null") == 0)
        return paths;
    for (const char *at = env_get("XDG_CONFIG_DIRS") ? env_get("XDG_CONFIG_DIRS") : "/etc/xdg"; *at;) {
        size_t len = strcspn(at, ":");
        add_path(&paths, at, len, "/pip/pip.conf");
        at += len + (at[len] == ':');
    }
    add_path(&paths, "", 0, "/etc/pip.conf");
    if (named && access(named, F_OK) == 0) {
        add_path(&paths, "", 0, named);
        return paths;
    }
    if (home)
        add_path(&paths, home, strlen(home), "/.pip/pip.conf");
    if (own)
        add_path(&paths, own, strlen(own), "/pip/pip.conf");
    else if (home)
        add_path(&paths, home, strlen(home), "/.config/pip/pip.conf");
    return paths;
}

/* NULL if it is not set, or empty. */
static char *pip_option(const char *variable, const char *key) {
    static const char *const sections[] = {"install", "global"};
    char *value = env_get(variable) ? text_copy(env_get(variable)) : NULL;
    struct text_list paths = pip_files();
    for (size_t section = 0; section < COUNT_OF(sections); section++)
        for (size_t i = paths.count; i-- && !value;)
            value = ini_get(paths.items[i], sections[section], key);
    text_list_free(&paths);
    if (value && *value)
        return value;
    free(value);
    return NULL;
}

/* Moves user:password@ out of the URL, so that it reaches neither the cache nor a link's other host. */
static void read_url(struct source *source, const char *url) {
    const char *start = strstr(url, "://") + 3, *at = memrchr(start, '@', strcspn(start, "/?#"));
    source->place = text_format("%.*s%s", (int)(start - url), url, at ? at + 1 : start);
    source->origin = url_origin(source->place);
    scoped_text char *user = at ? url_unescape(start, (size_t)(at - start)) : NULL;
    if (!user)
        return;
    scoped_text char *pair = text_format("%s%s", user, memchr(start, ':', (size_t)(at - start)) ? "" : ":");
    struct buffer header = {0};
    buffer_printf(&header, "Authorization: Basic ");
    base64_encode(&header, pair, strlen(pair));
    source->authorization = header.data;
}

static void clear_source(struct source *source) {
    free(source->place);
    free(source->origin);
    free(source->authorization);
    free(source->label);
}

static int add_source(struct sources *sources, const char *text, enum source_kind kind, struct error *err) {
    struct source source = {.kind = kind, .place = url_file_path(text)};
    struct stat info;
    if (!source.place && strstr(text, "://")) {
        read_url(&source, text);
        source.label = text_format("package source %zu (an index)", sources->count + 1);
    } else {
        source.kind = SOURCE_FOLDER;
        source.place = source.place ? source.place : text_copy(text);
        source.label = text_format("package source %zu (a wheelhouse)", sources->count + 1);
    }
    if (source.kind == SOURCE_FOLDER ? stat(source.place, &info) < 0 || !S_ISDIR(info.st_mode) : !source.origin) {
        clear_source(&source);
        return error_set(err, ERROR_INVALID, "each must be a directory that exists, or an http or https URL");
    }
    sources->items = must(reallocarray(sources->items, sources->count + 1, sizeof source));
    sources->items[sources->count++] = source;
    return 0;
}

/* A mistake in pip's set-up must not stop a worker that may never install anything. Takes list, or NULL. */
static void add_pip_sources(struct sources *sources, char *list, const char *option, enum source_kind kind) {
    scoped_text char *taken = list;
    struct error err;
    for (char *rest = taken, *word; (word = strsep(&rest, " \t\r\n"));)
        if (*word && add_source(sources, word, kind, &err) < 0)
            log_debug("package_source_ignored", "{ssss}", "option", option, "error", err.message);
}

static bool is_true(const char *text) {
    return text && (strchr("1yYtT", *text) || strcasecmp(text, "on") == 0);
}

int sources_read(struct sources *sources, const struct settings *settings, struct error *err) {
    *sources = (struct sources){.ca_file = pip_option("PIP_CERT", "cert")};
    const char *bundle = env_get("REQUESTS_CA_BUNDLE") ? env_get("REQUESTS_CA_BUNDLE") : env_get("SSL_CERT_FILE");
    if (!sources->ca_file && bundle)
        sources->ca_file = text_copy(bundle);
    for (size_t i = 0; i < settings->wheelhouses.count; i++)
        if (add_source(sources, settings->wheelhouses.items[i], SOURCE_PAGE, err) < 0)
            return error_wrap(err, "--wheelhouse");
    for (size_t i = 0; i < settings->package_indexes.count; i++)
        if (add_source(sources, settings->package_indexes.items[i], SOURCE_INDEX, err) < 0)
            return error_wrap(err, "--package-index");
    if (sources->count)
        return 0;
    add_pip_sources(sources, pip_option("PIP_FIND_LINKS", "find-links"), "find-links", SOURCE_PAGE);
    scoped_text char *no_index = pip_option("PIP_NO_INDEX", "no-index");
    if (is_true(no_index))
        return 0;
    char *index = pip_option("PIP_INDEX_URL", "index-url");
    add_pip_sources(sources, index ? index : text_copy(DEFAULT_INDEX), "index-url", SOURCE_INDEX);
    add_pip_sources(sources, pip_option("PIP_EXTRA_INDEX_URL", "extra-index-url"), "extra-index-url", SOURCE_INDEX);
    return 0;
}

void sources_clear(struct sources *sources) {
    for (size_t i = 0; i < sources->count; i++)
        clear_source(&sources->items[i]);
    free(sources->items);
    free(sources->ca_file);
    *sources = (struct sources){0};
}
