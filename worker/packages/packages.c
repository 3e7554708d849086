#include "worker/packages/packages.h"

#include <assert.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/offload/fetch.h"
#include "worker/offload/threads.h"
#include "worker/packages/catalog.h"
#include "worker/packages/marker.h"

#define RESOLVING_THREADS 4
#define READING_THREADS 2 /* A separate pool, so that a slow index does not hold up cached wheels. */
#define WANTED_MAX_COUNT 100
#define NAMES_MAX_BYTES 1024

struct packages {
    struct allowlist allowlist;
    struct sources sources;
    struct cache cache;
    struct threads *resolving, *reading;
};

struct chosen {
    char *filename, *path;
    int64_t size;
};

struct install {
    struct packages *packages;
    bool busy, resolved;
    atomic_bool closed;
    resolved_fn *on_resolved;
    wheel_read_fn *on_read;
    void *arg;

    /* Only the thread uses these while busy is set. The chosen wheels no longer change once it is resolved. */
    struct requirements wanted;
    struct target target;
    int64_t max_bytes;
    struct chosen *wheels;
    size_t count;
    char *warnings;
    const struct chosen *reading;
    int64_t offset;
    size_t len;
    struct buffer bytes;
    bool failed;
    const char *refusal;
    struct error err;
};

static int read_allowlist(struct allowlist *allowlist, const struct text_list *texts, struct error *err) {
    for (size_t i = 0; i < texts->count; i++) {
        const char *text = texts->items[i];
        allowlist->any |= strcmp(text, "*") == 0;
        if (strcmp(text, "*") == 0)
            continue;
        const struct requirement *entry = requirements_add(&allowlist->entries, text, strlen(text), err);
        if (!entry || entry->has_url || entry->marker || entry->extras.count)
            return error_set(err, ERROR_INVALID, "--allowed-packages: `%s` must be like numpy or numpy<3, or *", text);
    }
    return 0;
}

static void free_packages(void *arg) {
    struct packages *packages = arg;
    requirements_clear(&packages->allowlist.entries);
    sources_clear(&packages->sources);
    free(packages->cache.folder);
    free(packages);
}

struct packages *packages_open(uv_loop_t *loop, const struct settings *settings, struct error *err) {
    fetch_prepare();
    struct packages *packages = memory_zeroed(sizeof *packages);
    if (read_allowlist(&packages->allowlist, &settings->allowed_packages, err) < 0 ||
        sources_read(&packages->sources, settings, err) < 0) {
        free_packages(packages);
        return NULL;
    }
    packages->cache = (struct cache){text_copy(settings->package_cache), settings->package_cache_mb * (int64_t)MIB};
    packages->resolving = threads_open(loop, RESOLVING_THREADS);
    packages->reading = threads_open(loop, READING_THREADS);
    return packages;
}

static void close_reading(void *packages) {
    threads_close(((struct packages *)packages)->reading, free_packages, packages);
}

void packages_close(struct packages *packages) {
    threads_close(packages->resolving, close_reading, packages);
}

static json_t *error_of(const char *status, const char *name, const char *message) {
    scoped_text char *text = text_format("packages: %s", message);
    return value_pack("{ssssso}", "status", status, "name", name, "message", value_text(text, strlen(text)));
}

static bool names_a_place(const char *text) {
    static const char *const endings[] = {".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"};
    size_t len = strcspn(text, ";["), word_len = strcspn(text, ";[ \t");
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (word_len >= strlen(endings[i]) &&
            strncasecmp(text + word_len - strlen(endings[i]), endings[i], strlen(endings[i])) == 0)
            return true;
    return *text == '.' || *text == '~' || strcspn(text, "/\\@:") < len;
}

static json_t *refuse_form(const char *text, const char *why) {
    /* Quote the text only up to its first colon, since a URL's password could follow. */
    int len = (int)strcspn(text, ":");
    scoped_text char *message = text_format("`%.*s%s`: %s", len < 200 ? len : 200, text, text[len] ? "..." : "", why);
    return error_of("rejected", "InvalidRequirement", message);
}

static json_t *refuse_name(const struct allowlist *allowlist, const char *name) {
    scoped_buffer struct buffer message = {0};
    buffer_printf(&message, "%s is not on this fleet's allowlist, which %s", name,
                  allowlist->entries.count ? "has" : "is empty");
    for (size_t i = 0; i < allowlist->entries.count; i++) {
        if (message.len > NAMES_MAX_BYTES) {
            buffer_printf(&message, " and %zu more", allowlist->entries.count - i);
            break;
        }
        buffer_printf(&message, "%s %s", i ? "," : "", allowlist->entries.items[i].text);
    }
    return error_of("rejected", "NotAllowed", message.data);
}

/* NULL, or the error. */
static json_t *add_wanted(struct install *install, const json_t *item) {
    static const char names_only[] = "URLs, paths and archives are refused; give a package's name";
    if (!value_is_text(item))
        return error_of("rejected", "InvalidRequirement", "each must be text");
    const char *text = json_string_value(item), *start = text + strspn(text, " \t");
    if (*start == '-')
        return refuse_form(text, "options are refused; give a package's name");
    if (names_a_place(start))
        return refuse_form(text, names_only);
    struct error err;
    const struct requirement *wanted = requirements_add(&install->wanted, text, json_string_length(item), &err);
    if (!wanted || wanted->has_url)
        return refuse_form(text, wanted ? names_only : err.message);
    int applies = wanted->marker ? marker_evaluate(wanted->marker, install->target.markers, "") : 1;
    if (applies < 0)
        return refuse_form(text, "what follows the semicolon is not an environment marker");
    const struct allowlist *allowlist = &install->packages->allowlist;
    return !applies || allowlist_has(allowlist, wanted->name) ? NULL : refuse_name(allowlist, wanted->name);
}

static json_t *read_request(struct install *install, const json_t *wanted, const json_t *python) {
    struct error err;
    /* Not `rejected`: the kernel wrote `python`, and may already have run the job's code. */
    if (target_read(&install->target, python, &err) < 0)
        return error_of("error", "InstallError", err.message);
    if (!json_array_size(wanted) || json_array_size(wanted) > WANTED_MAX_COUNT)
        return error_of("rejected", "InvalidRequirement", "give 1 to 100 of them");
    json_t *error = NULL;
    for (size_t i = 0; !error && i < json_array_size(wanted); i++)
        error = add_wanted(install, json_array_get(wanted, i));
    return error;
}

static int fetch_wheels(struct install *install, struct catalog *catalog, const struct resolution *resolution,
                        struct error *err) {
    install->wheels = memory_zeroed((resolution->count + 1) * sizeof *install->wheels);
    int64_t total = 0;
    for (size_t i = 0; i < resolution->count; i++) {
        struct chosen *chosen = &install->wheels[install->count++];
        chosen->filename = text_copy(resolution->wheels[i]->filename);
        if (!(chosen->path = catalog_fetch(catalog, resolution->wheels[i], err)))
            return -1;
        struct stat info;
        if (stat(chosen->path, &info) < 0)
            return files_error(err, chosen->filename);
        total += chosen->size = info.st_size;
        if (total > install->max_bytes)
            return error_set(err, ERROR_INVALID, "with %s, the wheels take more than sandbox.disk_mb (%lld)",
                             chosen->filename, (long long)(install->max_bytes / (int64_t)MIB));
    }
    return 0;
}

static void find_wheels(void *arg) {
    struct install *install = arg;
    const struct packages *packages = install->packages;
    struct catalog catalog = {&packages->sources, &packages->cache, &install->target, &install->closed,
                              .wheel_max_bytes = install->max_bytes};
    struct provider provider = catalog_provider(&catalog);
    struct resolution resolution;
    install->failed =
        resolve(&resolution, &install->wanted, &install->target, &packages->allowlist, &provider, &install->err) < 0 ||
        fetch_wheels(install, &catalog, &resolution, &install->err) < 0;
    install->refusal = resolution.refusal;
    if (install->failed && !install->refusal && install->err.kind == ERROR_INVALID)
        install->refusal = "InputTooLarge";
    install->warnings = resolution.warnings.len ? text_copy(resolution.warnings.data) : NULL;
    resolution_clear(&resolution);
    target_clear(&install->target);
    if (catalog.downloaded_bytes)
        cache_trim(&packages->cache);
}

/* False if it was closed meanwhile, and is now gone. */
static bool take_back(struct install *install) {
    install->busy = false;
    if (!install->closed)
        return true;
    install_close(install);
    return false;
}

static void on_found(void *arg) {
    struct install *install = arg;
    if (!take_back(install))
        return;
    scoped_json json_t *filenames = NULL, *error = NULL;
    if (!install->failed) {
        install->resolved = true;
        filenames = must(json_array());
        for (size_t i = 0; i < install->count; i++)
            json_array_append_new(filenames, json_string(install->wheels[i].filename));
    } else if (install->refusal) {
        error = error_of("rejected", install->refusal, install->err.message);
    } else {
        log_warn("package_source_failed", "{ss}", "error", install->err.message);
        error = error_of("unavailable", "PackageSourceFailed", install->err.message);
    }
    install->on_resolved(install->arg, filenames, error);
}

struct install *install_start(struct packages *packages, const json_t *wanted, const json_t *python, int64_t max_bytes,
                              resolved_fn *done, void *arg, json_t **error) {
    struct install *install = memory_zeroed(sizeof *install);
    *install = (struct install){.packages = packages, .on_resolved = done, .arg = arg, .max_bytes = max_bytes};
    if ((*error = read_request(install, wanted, python))) {
        install_close(install);
        return NULL;
    }
    install->busy = true;
    threads_run(packages->resolving, find_wheels, on_found, install);
    return install;
}

static const struct chosen *find_chosen(const struct install *install, const char *filename) {
    for (size_t i = 0; install->resolved && i < install->count; i++)
        if (strcmp(install->wheels[i].filename, filename) == 0)
            return &install->wheels[i];
    return NULL;
}

const char *install_warnings(const struct install *install) {
    return install->warnings;
}

int64_t install_wheel_size(const struct install *install, const char *filename) {
    const struct chosen *chosen = find_chosen(install, filename);
    return chosen ? chosen->size : -1;
}

static int read_part(struct install *install, struct error *err) {
    const struct chosen *chosen = install->reading;
    scoped_fd int fd = open(chosen->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return files_error(err, "open it");
    size_t left = install->offset < chosen->size ? (size_t)(chosen->size - install->offset) : 0;
    size_t len = install->len < left ? install->len : left;
    buffer_reserve(&install->bytes, 0);
    if (files_read(fd, install->offset, len, &install->bytes, err) < 0)
        return -1;
    return install->bytes.len == len ? 0 : error_set(err, ERROR_TRANSIENT, "it changed while it was being read");
}

static void read_wheel(void *arg) {
    struct install *install = arg;
    install->failed = read_part(install, &install->err) < 0;
}

static void on_wheel_read(void *arg) {
    struct install *install = arg;
    scoped_buffer struct buffer bytes = install->bytes;
    install->bytes = (struct buffer){0};
    struct error err = install->err;
    if (take_back(install))
        install->on_read(install->arg, install->failed ? NULL : &bytes, install->failed ? &err : NULL);
}

void install_read(struct install *install, const char *filename, int64_t offset, size_t len, wheel_read_fn *done,
                  void *arg) {
    assert(!install->busy && offset >= 0 && len);
    install->busy = true;
    install->reading = must((void *)find_chosen(install, filename));
    install->offset = offset;
    install->len = len;
    install->on_read = done;
    install->arg = arg;
    threads_run(install->packages->reading, read_wheel, on_wheel_read, install);
}

void install_close(struct install *install) {
    install->closed = true;
    if (install->busy)
        return;
    for (size_t i = 0; i < install->count; i++) {
        free(install->wheels[i].filename);
        free(install->wheels[i].path);
    }
    free(install->wheels);
    free(install->warnings);
    requirements_clear(&install->wanted);
    target_clear(&install->target);
    free(install);
}
