#include "common/wire/policy.h"

#include <fnmatch.h>
#include <string.h>

#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/job/paths.h"

static const char *stated_backend(const struct settings *settings, const json_t *stated) {
    const char *backend = value_get_text(stated, "backend");
    return backend ? backend : settings->backend;
}

bool policy_image_is_path(const char *image) {
    return *image == '/' || *image == '.';
}

/* Whether the backend, given this image, would run its own default in place of it. */
static bool is_replaced(const struct backend_row *row, const char *image) {
    bool unusable =
        strcmp(image, DEFAULT_IMAGE) == 0 || (row->images == IMAGE_DIRECTORY && !policy_image_is_path(image));
    return unusable && strcmp(image, row->default_image) != 0;
}

static bool suits(const struct backend_row *row, const char *image) {
    return !is_replaced(row, image) && (row->images == IMAGE_DIRECTORY || !policy_image_is_path(image));
}

/* The image that the backend runs when it is given this one. Only an image that the operator named gets here, so a
 * job cannot probe the worker's files. */
static json_t *real_image(const char *backend, const char *image) {
    const struct backend_row *row = backend_table_row(backend);
    if (is_replaced(row, image))
        image = row->default_image;
    bool is_directory = row->images == IMAGE_DIRECTORY && policy_image_is_path(image);
    scoped_text char *path = is_directory ? realpath(image, NULL) : NULL;
    if (is_directory && !path && *image == '.') { /* It is missing, which the backend will say. */
        scoped_text char *here = getcwd(NULL, 0);
        path = text_format("%s/%s", here ? here : "", image);
    }
    return value_text(path ? path : image, strlen(path ? path : image));
}

/* --image is for --backend, and other backends get their own default. The exception is a container image's name that
 * --backend would not run: that goes to the backends that can. */
static json_t *default_image(const struct settings *settings, const char *backend) {
    const struct backend_row *chosen = backend_table_row(settings->backend);
    bool inherited = backend_table_row(backend)->images == IMAGE_REGISTRY && is_replaced(chosen, settings->image);
    return real_image(backend, inherited || !strcmp(backend, settings->backend) ? settings->image : DEFAULT_IMAGE);
}

static int refuse_unlisted(const char *field, const char *stated, const char *usual, const struct text_list *others,
                           struct error *err) {
    scoped_buffer struct buffer allowed = {0};
    buffer_printf(&allowed, "%s", usual);
    for (size_t i = 0; i < others->count; i++)
        if (strcmp(others->items[i], usual) != 0)
            buffer_printf(&allowed, ", %s", others->items[i]);
    return error_set(err, ERROR_INVALID, "sandbox.%s: \"%.200s\" is not allowed; this fleet has %s", field, stated,
                     allowed.data);
}

/* A pattern's `*` stays within one part of a name, and never stands for `..`, so that it cannot reach another
 * registry or folder. */
static bool is_allowed_image(const struct settings *settings, const char *image) {
    for (size_t i = 0; i < settings->allowed_images.count; i++)
        if (fnmatch(settings->allowed_images.items[i], image, FNM_PATHNAME | FNM_PERIOD) == 0)
            return true;
    return text_list_has(&settings->allowed_images, image) || strcmp(image, settings->image) == 0;
}

static int check_image(const struct settings *settings, const char *backend, const char *image, struct error *err) {
    scoped_json json_t *usual = default_image(settings, backend);
    if (value_equals_text(usual, image))
        return 0;
    if (!is_allowed_image(settings, image))
        return refuse_unlisted("image", image, json_string_value(usual), &settings->allowed_images, err);
    if (!suits(backend_table_row(backend), image))
        return error_set(err, ERROR_INVALID, "sandbox.image: \"%.200s\" is not an image for backend %s", image,
                         backend);
    return 0;
}

int policy_check_default_image(const struct settings *settings, struct error *err) {
    const struct backend_row *row = backend_table_row(settings->backend);
    if (!settings->image_stated || !is_replaced(row, settings->image))
        return 0;
    return error_set(err, ERROR_INVALID, "--image: \"%.200s\" is not %s, so backend %s would run \"%s\" instead",
                     settings->image, row->images == IMAGE_DIRECTORY ? "the path of a root directory" : "a template",
                     row->name, row->default_image);
}

static int check_cap(const json_t *map, const char *prefix, const char *field, double cap, struct error *err) {
    double number = json_number_value(value_get(map, field));
    if (number > cap)
        return error_set(err, ERROR_INVALID, "%s%s: %.15g is above this fleet's limit of %.15g", prefix, field, number,
                         cap);
    return 0;
}

static int check_allowed(const json_t *stated, const char *field, bool allowed, struct error *err) {
    if (!allowed && value_get_flag(stated, field))
        return error_set(err, ERROR_INVALID, "sandbox.%s: not allowed on this fleet (--allow-%s)", field, field);
    return 0;
}

static int check_hosts(const struct text_list *allowed, const json_t *stated, struct error *err) {
    size_t index;
    const json_t *item;
    json_array_foreach (value_get(stated, "hosts"), index, item) {
        struct host host;
        if (value_get_flag(stated, "network"))
            return error_set(err, ERROR_INVALID, "sandbox.hosts: must not come with network, which reaches any host");
        if (host_parse_pattern(&host, json_string_value(item), json_string_length(item)) && hosts_cover(allowed, &host))
            continue;
        scoped_buffer struct buffer listed = {0};
        for (size_t i = 0; i < allowed->count; i++)
            buffer_printf(&listed, "%s%s", i ? ", " : "", allowed->items[i]);
        return error_set(err, ERROR_INVALID, "sandbox.hosts: \"%s\" is not allowed on this fleet (--allowed-hosts: %s)",
                         json_string_value(item), listed.len ? listed.data : "none");
    }
    return 0;
}

static bool is_writable(const struct settings *settings, const json_t *stated) {
    return value_get(stated, "writable") ? value_get_flag(stated, "writable") : settings->defaults.writable;
}

int policy_check(const struct settings *settings, const struct job *job, struct error *err) {
    const struct sandbox_limits *caps = &settings->caps;
    const json_t *stated = job->sandbox;
    if (check_cap(job->body, "", "timeout_s", (double)caps->timeout_ms / 1000, err) < 0 ||
        check_cap(job->body, "", "deadline_s", (double)caps->idle_timeout_ms / 1000, err) < 0)
        return -1;
    if (!stated)
        return 0;
    if (check_cap(stated, "sandbox.", "memory_mb", (double)caps->memory_mb, err) < 0 ||
        check_cap(stated, "sandbox.", "cpus", caps->cpus, err) < 0 ||
        check_cap(stated, "sandbox.", "disk_mb", (double)caps->disk_mb, err) < 0 ||
        check_cap(stated, "sandbox.", "max_processes", (double)caps->max_processes, err) < 0 ||
        check_cap(stated, "sandbox.", "idle_timeout_s", (double)caps->idle_timeout_ms / 1000, err) < 0 ||
        check_allowed(stated, "network", caps->network, err) < 0 ||
        check_allowed(stated, "writable", caps->writable, err) < 0 ||
        check_allowed(stated, "subprocesses", caps->subprocesses, err) < 0 ||
        check_hosts(&settings->allowed_hosts, stated, err) < 0)
        return -1;
    if (value_get(stated, "run_as") && !is_writable(settings, stated))
        return error_set(err, ERROR_INVALID, "sandbox.run_as: needs sandbox.writable");
    const char *backend = stated_backend(settings, stated), *image = value_get_text(stated, "image");
    if (strcmp(backend, settings->backend) != 0 && !text_list_has(&settings->allowed_backends, backend))
        return refuse_unlisted("backend", backend, settings->backend, &settings->allowed_backends, err);
    return image ? check_image(settings, backend, image, err) : 0;
}

/* In the normal form of a job's, so that a job may state the default again. */
static json_t *default_hosts(const struct text_list *given) {
    struct text_list normal = {0};
    for (size_t i = 0; i < given->count; i++) {
        struct host host;
        char text[HOST_TEXT_SIZE];
        host_parse_pattern(&host, given->items[i], strlen(given->items[i]));
        host_format(text, &host);
        if (!text_list_has(&normal, text))
            text_list_add(&normal, text, strlen(text));
    }
    if (normal.count)
        qsort((void *)normal.items, normal.count, sizeof *normal.items, text_compare);
    json_t *hosts = text_list_value(&normal);
    text_list_free(&normal);
    return hosts;
}

/* A job that states `hosts` or `network` does not get the other by default. */
static void add_hosts(json_t *options, const struct settings *settings, const json_t *stated) {
    scoped_json json_t *hosts = json_incref(value_get(stated, "hosts"));
    if (hosts && !value_get(stated, "network"))
        json_object_set_new(options, "network", json_false());
    if (!hosts && !value_get(stated, "network") && settings->hosts.count)
        hosts = default_hosts(&settings->hosts);
    if (json_array_size(hosts))
        json_object_set(options, "hosts", hosts);
}

/* These are left out unless they are set, so that the options of a default sandbox stay those of release 0.1.0. */
static void add_level_2_options(json_t *options, const struct settings *settings, const json_t *stated) {
    if (is_writable(settings, stated))
        json_object_set_new(options, "writable", json_true());
    if (value_get(stated, "run_as"))
        json_object_set(options, "run_as", value_get(stated, "run_as"));
    if (value_get(stated, "workdir") &&
        (value_get(options, "writable") || !value_has_text(stated, "workdir", WORKSPACE)))
        json_object_set(options, "workdir", value_get(stated, "workdir"));
    if (json_object_size(value_get(stated, "env")))
        json_object_set(options, "env", value_get(stated, "env"));
    add_hosts(options, settings, stated);
}

json_t *policy_options(const struct settings *settings, const json_t *stated) {
    const struct sandbox_limits *defaults = &settings->defaults;
    const char *backend = stated_backend(settings, stated), *image = value_get_text(stated, "image");
    json_t *options =
        value_pack("{ss sn sI sf sI sI sb sb sf sb sn sb}", "backend", backend, "image", "memory_mb",
                   (json_int_t)defaults->memory_mb, "cpus", defaults->cpus, "disk_mb", (json_int_t)defaults->disk_mb,
                   "max_processes", (json_int_t)defaults->max_processes, "subprocesses", defaults->subprocesses,
                   "network", defaults->network, "idle_timeout_s", (double)defaults->idle_timeout_ms / 1000, "durable",
                   false, "allowed_imports", "filesystem", true);
    json_object_update_existing(options, (json_t *)stated);
    json_object_set_new(options, "image", image ? real_image(backend, image) : default_image(settings, backend));
    add_level_2_options(options, settings, stated);
    return options;
}
