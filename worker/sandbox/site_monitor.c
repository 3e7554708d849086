#include "worker/sandbox/site_monitor.h"

#include <assert.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/wire/policy.h"
#include "worker/sandbox/local/free_memory.h"

/* Waits are counted in ticks, which come later on a busy machine and not at all while the worker is frozen. So the
 * worker's own delays are never blamed on the site. */
#define TICK_MS 250
#define SILENCE_MS 5000          /* How long a site may leave a probe, and everything else, unanswered. */
#define SILENT_SITE_WAIT_MS 1000 /* How long a new creation waits for a site that is already silent. */
#define IMAGE_LIST_INTERVAL_MS 30000
#define MAX_IMAGES 2048 /* The most that a site reports, and the most whose use is remembered. */

struct creation {
    struct site_monitor *monitor;
    json_t *spec_copy;
    struct sandbox_spec spec;
    int64_t began_ms;
    created_fn *created; /* NULL once the caller is answered, which may be before the backend is done. */
    void *arg;
    struct error err;      /* The backend's failure, which waits for a probe. Its kind is 0 until then. */
    unsigned probes_begun; /* monitor->probes_begun at the time of that failure. */
    struct creation *prev, *next;
};

struct site_monitor {
    struct site *site;
    struct site_capacity capacity;
    int64_t now_ms;             /* The ticks so far, as a time. So are the other times here. */
    struct creation *creations; /* Those whose callers wait, oldest first. */

    bool probing, doubted; /* doubted: the last probe failed, and was not believed. */
    unsigned probes_begun;
    unsigned answers_at_tick, answers_at_probe; /* Of site->answers. */
    int64_t quiet_since_ms;                     /* The last answer, or the last beginning or end of a probe. */

    json_t *images;          /* The keys are those that the site has. */
    struct text_list named;  /* --image, and those of --allowed-images that are not patterns. */
    json_t *used;            /* The keys are those that sandboxes were made of, the latest last. */
    struct text_list sought; /* `used` and `named`, while the site lists its images. */
    bool listing, has_patterns;
    int64_t list_at_ms;
    void (*images_changed)(void *arg);
    void *arg;
};

static void set_health(struct site_monitor *monitor, const struct error *err) {
    const char *backend = monitor->site->backend->name;
    if (monitor->capacity.healthy == !err || monitor->site->context->closing)
        return;
    monitor->capacity.healthy = !err;
    monitor->list_at_ms = 0; /* List the images again, since the engine may have been replaced. */
    if (err)
        log_warn("site_unhealthy", "{ssss}", "backend", backend, "error", err->message);
    else
        log_info("site_healthy", "{ss}", "backend", backend);
}

/* The name that a sandbox's options would give it. `image` is NULL for the backend's default. NULL if no job may name
 * it on this site. */
static char *allowed_name(const struct site *site, const char *image) {
    scoped_json json_t *stated =
        value_pack("{ssso*}", "backend", site->backend->name, "image", image ? value_text(image, strlen(image)) : NULL);
    if (policy_check(site->context->settings, &(struct job){.sandbox = stated}, &(struct error){0}) < 0)
        return NULL;
    scoped_json json_t *options = policy_options(site->context->settings, stated);
    return text_copy(value_get_text(options, "image"));
}

static bool add_image(json_t *images, const char *image) {
    return image && json_object_size(images) < MAX_IMAGES && !json_object_get(images, image) &&
           json_object_set_new(images, image, json_true()) == 0;
}

/* A job may spell an image in a way that the site's own list does not, so its spelling is remembered. */
static void note_use(struct site_monitor *monitor, const char *image) {
    json_object_del(monitor->used, image);
    if (json_object_size(monitor->used) == MAX_IMAGES)
        json_object_del(monitor->used, json_object_iter_key(json_object_iter(monitor->used)));
    add_image(monitor->used, image);
    if (add_image(monitor->images, image))
        monitor->images_changed(monitor->arg);
}

static void take_images(struct site_monitor *monitor, const json_t *present) {
    scoped_json json_t *images = must(json_object());
    for (size_t i = 0; i < monitor->sought.count; i++)
        if (json_object_get(present, monitor->sought.items[i]))
            add_image(images, monitor->sought.items[i]);
    const char *image;
    json_t *unused;
    json_object_foreach (monitor->has_patterns ? (json_t *)present : NULL, image, unused) {
        if (json_object_size(images) == MAX_IMAGES)
            break;
        scoped_text char *name = json_object_get(images, image) ? NULL : allowed_name(monitor->site, image);
        add_image(images, name);
    }
    if (json_equal(images, monitor->images))
        return;
    json_object_clear(monitor->images);
    json_object_update(monitor->images, images);
    monitor->images_changed(monitor->arg);
}

static void on_images_listed(void *arg, const json_t *present, const struct error *err) {
    struct site_monitor *monitor = arg;
    if (!err)
        take_images(monitor, present);
    text_list_free(&monitor->sought);
    monitor->listing = false;
}

static void list_images(struct site_monitor *monitor) {
    struct site *site = monitor->site;
    const char *image;
    json_t *unused;
    json_object_foreach (monitor->used, image, unused)
        text_list_add(&monitor->sought, image, strlen(image));
    for (size_t i = 0; i < monitor->named.count; i++)
        text_list_add(&monitor->sought, monitor->named.items[i], strlen(monitor->named.items[i]));
    monitor->listing = true;
    monitor->list_at_ms = monitor->now_ms + MIN(IMAGE_LIST_INTERVAL_MS, site->context->settings->sweep_interval_ms);
    site->images_changed = false;
    site->backend->list_images(site, &monitor->sought, on_images_listed, monitor);
}

static void creation_free(struct creation *creation) {
    json_decref(creation->spec_copy);
    free(creation);
}

static void answer(struct creation *creation, const struct sandbox_ref *ref, const struct error *err) {
    created_fn *created = creation->created;
    DL_DELETE(creation->monitor->creations, creation);
    creation->created = NULL;
    created(creation->arg, ref, err);
}

/* Fails the creation with the backend's own error if there is one, and frees it. Otherwise fails it with `why`, and
 * does not free it, since the backend is still working on it. */
static void give_up(struct creation *creation, const struct error *why) {
    bool ended = creation->err.kind;
    answer(creation, NULL, ended ? &creation->err : why);
    if (ended)
        creation_free(creation);
}

/* A caller may begin another creation from its callback, so this takes only those that are there now. */
static void fail_site(struct site_monitor *monitor, const struct error *cause, int64_t begun_by_ms) {
    struct error err = *cause;
    err.kind = ERROR_TRANSIENT;
    set_health(monitor, &err);
    struct creation *creation;
    size_t count;
    DL_COUNT(monitor->creations, creation, count);
    while (count-- > 0 && monitor->creations && monitor->creations->began_ms <= begun_by_ms)
        give_up(monitor->creations, &err);
}

static struct creation *find_failed(const struct site_monitor *monitor, unsigned before_probe) {
    struct creation *creation = monitor->creations;
    while (creation && !(creation->err.kind && creation->probes_begun < before_probe))
        creation = creation->next;
    return creation;
}

static void probe(struct site_monitor *monitor);

static void on_probed(void *arg, const struct error *err) {
    struct site_monitor *monitor = arg;
    monitor->quiet_since_ms = monitor->now_ms;
    bool closing = monitor->site->context->closing;
    /* If others were answered meanwhile, only the probe's own connection may be at fault. */
    monitor->doubted = err && !closing && !monitor->doubted && monitor->site->answers != monitor->answers_at_probe;
    monitor->probing = false;
    unsigned probes_begun = monitor->probes_begun;
    if (!err) {
        set_health(monitor, NULL);
        for (struct creation *failed; (failed = find_failed(monitor, probes_begun + closing));)
            give_up(failed, NULL);
    } else if (!monitor->doubted) {
        fail_site(monitor, err, monitor->now_ms);
    }
    if (find_failed(monitor, monitor->probes_begun + 1))
        probe(monitor);
}

static void probe(struct site_monitor *monitor) {
    if (monitor->probing || monitor->site->context->closing)
        return;
    monitor->probing = true;
    monitor->probes_begun++;
    monitor->answers_at_probe = monitor->site->answers;
    monitor->quiet_since_ms = monitor->now_ms;
    monitor->site->backend->probe(monitor->site, on_probed, monitor);
}

static void ignore_outcome(void *arg, const struct error *err) {}

static void on_created(void *arg, const struct sandbox_ref *ref, const struct error *err) {
    struct creation *creation = arg;
    struct site_monitor *monitor = creation->monitor;
    struct site *site = monitor->site;
    if (!err) {
        set_health(monitor, NULL);
        note_use(monitor, value_get_text(creation->spec.options, "image"));
    }
    if (!creation->created) {
        if (!err && !site->context->closing)
            site->backend->destroy(site, ref, ignore_outcome, NULL);
    } else if (err && err->kind != ERROR_INVALID && !site->context->closing) {
        /* The error does not tell a site that is down from, say, a registry that is. */
        creation->err = *err;
        creation->probes_begun = monitor->probes_begun;
        probe(monitor);
        return;
    } else {
        answer(creation, ref, err);
    }
    creation_free(creation);
}

void site_monitor_create(struct site_monitor *monitor, const struct sandbox_spec *spec, created_fn *created,
                         void *arg) {
    struct creation *creation = memory_zeroed(sizeof *creation);
    json_t *copy =
        value_pack("{ss ss ss ss? sO sO?}", "id", spec->id, "fleet", spec->fleet, "namespace", spec->namespace,
                   "secret", spec->secret, "options", spec->options, "stated", spec->stated);
    *creation = (struct creation){.monitor = monitor,
                                  .spec_copy = copy,
                                  .spec = {.id = value_get_text(copy, "id"),
                                           .fleet = value_get_text(copy, "fleet"),
                                           .namespace = value_get_text(copy, "namespace"),
                                           .secret = value_get_text(copy, "secret"),
                                           .options = spec->options,
                                           .stated = spec->stated,
                                           .snapshot = spec->snapshot,
                                           .for_one_job = spec->for_one_job},
                                  .began_ms = monitor->now_ms,
                                  .created = created,
                                  .arg = arg};
    DL_APPEND(monitor->creations, creation);
    monitor->site->backend->create(monitor->site, &creation->spec, on_created, creation);
}

static void check_health(struct site_monitor *monitor) {
    const struct site *site = monitor->site;
    bool healthy = monitor->capacity.healthy;
    if (site->answers != monitor->answers_at_tick && (healthy || monitor->probing))
        monitor->quiet_since_ms = monitor->now_ms;
    monitor->answers_at_tick = site->answers;
    int64_t quiet_ms = monitor->now_ms - monitor->quiet_since_ms;
    if (!monitor->probing) {
        if ((site->backend->may_hang || !healthy) && quiet_ms >= site->backend->probe_interval_ms)
            probe(monitor);
    } else if (site->backend->may_hang && quiet_ms >= (healthy ? SILENCE_MS : SILENT_SITE_WAIT_MS)) {
        struct error err;
        error_set(&err, ERROR_TRANSIENT, "%s has answered nothing for %d s",
                  backend_table_row(site->backend->name)->title, SILENCE_MS / 1000);
        fail_site(monitor, &err, monitor->now_ms - (healthy ? 0 : SILENT_SITE_WAIT_MS));
    }
}

static void on_tick(void *arg, const struct error *closing) {
    struct site_monitor *monitor = arg;
    const struct site *site = monitor->site;
    if (closing)
        return;
    backend_after(site->context, TICK_MS, on_tick, monitor);
    monitor->now_ms += TICK_MS;
    monitor->capacity.measured_at_ms = clock_steady_ms();
    monitor->capacity.free_mb = site->local ? free_memory_mb(PROC_FOLDER, site->cgroup) : -1;
    check_health(monitor);
    if (site->backend->list_images && monitor->capacity.healthy && !monitor->listing &&
        (site->images_changed || monitor->now_ms >= monitor->list_at_ms))
        list_images(monitor);
}

static void add_named(struct site_monitor *monitor, const char *image) {
    scoped_text char *name = allowed_name(monitor->site, image);
    if (name)
        text_list_add(&monitor->named, name, strlen(name));
    if (!monitor->site->backend->list_images)
        add_image(monitor->images, name);
}

struct site_monitor *site_monitor_open(struct site *site, void (*images_changed)(void *arg), void *arg) {
    struct site_monitor *monitor = memory_zeroed(sizeof *monitor);
    *monitor = (struct site_monitor){.site = site,
                                     .capacity = {.healthy = true},
                                     .images = must(json_object()),
                                     .used = must(json_object()),
                                     .images_changed = images_changed,
                                     .arg = arg};
    const struct text_list *allowed = &site->context->settings->allowed_images;
    add_named(monitor, NULL);
    for (size_t i = 0; i < allowed->count; i++) {
        if (backend_image_is_pattern(allowed->items[i]))
            monitor->has_patterns = true;
        else if (monitor->named.count < MAX_IMAGES)
            add_named(monitor, allowed->items[i]);
    }
    if (!site->context->closing)
        on_tick(monitor, NULL);
    return monitor;
}

struct site_capacity site_monitor_capacity(const struct site_monitor *monitor) {
    return monitor->capacity;
}

const json_t *site_monitor_images(const struct site_monitor *monitor) {
    return monitor->images;
}

void site_monitor_close(struct site_monitor *monitor) {
    if (!monitor)
        return;
    assert(!monitor->creations && !monitor->probing && !monitor->listing);
    text_list_free(&monitor->named);
    json_decref(monitor->used);
    json_decref(monitor->images);
    free(monitor);
}
