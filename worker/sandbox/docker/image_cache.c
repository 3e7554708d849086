#include "worker/sandbox/docker/image_cache.h"

#include <string.h>
#include <sys/param.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/wire/digest.h"
#include "common/wire/policy.h"

#define MARK_PREFIX "sandfleet.invalid/pulled/"
#define HASH_DIGITS 32
#define SHORT_ID_DIGITS 12
#define GRACE_S 5 /* An image that was used this recently is kept, since a container of it may be on its way. */
#define LIST_MAX_BYTES (32 * MIB)
#define REMOVAL_TIMEOUT_MS 600000

/* The name as the engine lists it, to be freed. */
static char *listed_name(const char *image) {
    const char *rest;
    if ((rest = text_after(image, "docker.io/")) || (rest = text_after(image, "index.docker.io/")))
        image = rest;
    if ((rest = text_after(image, "library/")) && !strchr(rest, '/'))
        image = rest;
    const char *slash = strrchr(image, '/'), *digest = strchr(image, '@'), *last = slash ? slash : image;
    if (digest)
        return text_format("%.*s%s", (int)(last + strcspn(last, ":@") - image), image, digest);
    return text_format("%s%s", image, strchr(last, ':') ? "" : ":latest");
}

/* A mark without its time, to be freed. */
static char *mark_repository(const char *name) {
    char hash[65];
    digest_sha256_hex(hash, name, strlen(name));
    return text_format(MARK_PREFIX "%.*s", HASH_DIGITS, hash);
}

static int64_t mark_time_s(const char *name) { /* -1 if it is no mark. */
    const char *colon = text_after(name, MARK_PREFIX) ? strchr(name, ':') : NULL;
    return colon ? strtoll(colon + 1, NULL, 10) : -1;
}

/* An image's tags and digests, as a new array of texts. */
static json_t *names_of(const json_t *description) {
    static const char *const fields[] = {"RepoTags", "RepoDigests"};
    json_t *names = must(json_array()), *name;
    size_t index;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        json_array_foreach (value_get(description, fields[i]), index, name)
            if (value_is_text(name))
                json_array_append(names, name);
    return names;
}

static int64_t last_use_s(const json_t *names) { /* -1 unless a worker pulled it. */
    int64_t latest_s = -1;
    for (size_t i = 0; i < json_array_size(names); i++)
        latest_s = MAX(latest_s, mark_time_s(json_string_value(json_array_get(names, i))));
    return latest_s;
}

static bool has_name(const json_t *names, const char *prefix, bool whole) {
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *rest = text_after(json_string_value(json_array_get(names, i)), prefix);
        if (rest && (!whole || !*rest))
            return true;
    }
    return false;
}

static char *default_name(const struct docker_site *docker) {
    scoped_json json_t *stated = value_pack("{ss}", "backend", "docker");
    scoped_json json_t *options = policy_options(docker->site.context->settings, stated);
    return listed_name(value_get_text(options, "image"));
}

static void ask(struct docker_site *docker, const char *method, const char *image, const char *action,
                docker_answered_fn *answered, void *arg) {
    scoped_buffer struct buffer path = {0};
    buffer_printf(&path, "/images/");
    http_escape(&path, image, "/:@");
    buffer_printf(&path, "%s", action);
    struct docker_request request = {.method = method, .path = path.data};
    if (strcmp(method, "DELETE") == 0)
        request.timeout_ms = REMOVAL_TIMEOUT_MS;
    docker_send(docker, &request, answered, arg);
}

struct marking {
    struct docker_site *docker;
    char *replaced; /* The mark to remove afterwards, or NULL. */
    done_fn *done;  /* May be NULL. */
    void *arg;
};

static void ignore_answer(void *arg, const struct docker_answer *answer, const struct error *err) {}

static void on_marked(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct marking *marking = arg;
    if (!err && marking->replaced && !marking->docker->site.context->closing)
        ask(marking->docker, "DELETE", marking->replaced, "", ignore_answer, NULL);
    if (marking->done)
        marking->done(marking->arg, err);
    free(marking->replaced);
    free(marking);
}

static void mark(const char *image, const char *repository, const struct marking *filled) {
    struct marking *marking = memory_zeroed(sizeof *marking);
    *marking = *filled;
    scoped_buffer struct buffer action = {0};
    buffer_printf(&action, "/tag?tag=%lld&repo=", (long long)clock_wall_ms() / 1000);
    http_escape(&action, repository, NULL);
    ask(marking->docker, "POST", image, action.data, on_marked, marking);
}

void docker_mark_pulled(struct docker_site *docker, const char *image, done_fn *done, void *arg) {
    scoped_text char *name = listed_name(image), *default_image = default_name(docker),
                     *repository = mark_repository(name);
    if (strcmp(name, default_image) == 0 || docker->site.context->closing)
        done(arg, NULL);
    else
        mark(image, repository, &(struct marking){.docker = docker, .done = done, .arg = arg});
}

void docker_mark_used(struct docker_site *docker, const json_t *description) {
    scoped_json json_t *names = names_of(description);
    const char *id = value_get_text(description, "Id");
    for (size_t i = 0; id && i < json_array_size(names) && !docker->site.context->closing; i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (mark_time_s(name) < 0 || mark_time_s(name) >= clock_wall_ms() / 1000)
            continue;
        scoped_text char *repository = memory_copy(name, strcspn(name, ":"));
        mark(id, repository, &(struct marking){.docker = docker, .replaced = text_copy(name)});
    }
}

struct pulled_image {
    const char *id; /* In the listing's `images`. */
    int64_t used_s, bytes;
};

/* Lists the images, and then evicts one at a time. Workers that do so at once take them in the same order, so together
 * they remove no more than one would. */
struct listing {
    struct docker_site *docker;
    const struct text_list *sought;
    struct buffer body;
    json_t *images;       /* The engine's answer. */
    json_t *present;      /* The names, as keys. */
    struct buffer pulled; /* Of struct pulled_image, the least recently used first. */
    size_t at;            /* The one that is being evicted. */
    json_t *to_remove;    /* Its names that are left. */
    int64_t excess_bytes;
    images_listed_fn *listed;
    void *arg;
};

static void end_listing(struct listing *listing, const struct error *err) {
    for (size_t i = 0; !err && i < listing->sought->count; i++) {
        scoped_text char *name = listed_name(listing->sought->items[i]);
        if (json_object_get(listing->present, name))
            json_object_set_new(listing->present, listing->sought->items[i], json_true());
    }
    listing->listed(listing->arg, listing->present, err);
    buffer_free(&listing->body);
    buffer_free(&listing->pulled);
    json_decref(listing->images);
    json_decref(listing->present);
    json_decref(listing->to_remove);
    free(listing);
}

/* Also under the shorter name that jobs usually give it. */
static void note_name(struct listing *listing, const char *name, bool present) {
    const char *colon = strrchr(name, ':');
    size_t lens[] = {strlen(name), colon && strcmp(colon, ":latest") == 0 ? (size_t)(colon - name) : strlen(name)};
    for (size_t i = 0; i < COUNT_OF(lens) && mark_time_s(name) < 0; i++) {
        if (present)
            json_object_setn_new(listing->present, name, lens[i], json_true());
        else
            json_object_deln(listing->present, name, lens[i]);
    }
}

static const struct pulled_image *current(const struct listing *listing) {
    return (const struct pulled_image *)listing->pulled.data + listing->at;
}

static void evict(struct listing *listing);

static void evict_next(struct listing *listing, bool removed) {
    listing->excess_bytes -= removed ? current(listing)->bytes : 0;
    listing->at++;
    evict(listing);
}

static void remove_name(struct listing *listing);

static void on_name_removed(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct listing *listing = arg;
    const char *name = json_string_value(json_array_get(listing->to_remove, 0));
    if (err && err->kind != ERROR_GONE) {
        if (answer->status != 409 && !listing->docker->site.context->closing) /* A conflict means that it is in use. */
            log_warn("eviction_failed", "{ssss}", "image", name, "error", err->message);
        evict_next(listing, false);
        return;
    }
    if (!err && mark_time_s(name) < 0)
        log_info("image_evicted", "{sssI}", "image", name, "size_mb", (json_int_t)current(listing)->bytes >> 20);
    note_name(listing, name, false);
    json_array_remove(listing->to_remove, 0);
    remove_name(listing);
}

static void remove_name(struct listing *listing) {
    const char *name = json_string_value(json_array_get(listing->to_remove, 0));
    if (name && !listing->docker->site.context->closing)
        ask(listing->docker, "DELETE", name, "", on_name_removed, listing);
    else
        evict_next(listing, true);
}

static void on_containers_listed(void *arg, const struct docker_answer *answer, const struct error *err) {
    if (err || json_array_size(answer->json))
        evict_next(arg, false);
    else
        remove_name(arg);
}

/* The names that workers pulled, and then the marks, so that an eviction which is cut short is taken up again. The
 * engine removes the image with its last name, which it refuses while a container has the image. */
static json_t *names_to_remove(const json_t *names) {
    json_t *ours = must(json_array()), *name;
    size_t index;
    json_array_foreach (names, index, name) {
        scoped_text char *repository = mark_repository(json_string_value(name));
        if (mark_time_s(json_string_value(name)) >= 0)
            json_array_append(ours, name);
        else if (has_name(names, repository, false))
            json_array_insert(ours, 0, name);
    }
    return ours;
}

/* Earlier removals may have taken long, so the list is not trusted to say that the image is still unused. */
static void on_inspected(void *arg, const struct docker_answer *answer, const struct error *err) {
    struct listing *listing = arg;
    scoped_json json_t *names = names_of(answer->json);
    if (err || last_use_s(names) != current(listing)->used_s || listing->docker->site.context->closing) {
        evict_next(listing, err ? err->kind == ERROR_GONE : last_use_s(names) < 0);
        return;
    }
    json_decref(listing->to_remove);
    listing->to_remove = names_to_remove(names);
    json_t *filters = value_pack("{s[s]}", "ancestor", current(listing)->id);
    scoped_text char *path = docker_filtered_path("/containers/json?limit=1&all=true", filters);
    docker_send(listing->docker, &(struct docker_request){.path = path}, on_containers_listed, listing);
}

static void evict(struct listing *listing) {
    if (listing->excess_bytes > 0 && listing->at < listing->pulled.len / sizeof(struct pulled_image) &&
        current(listing)->used_s < clock_wall_ms() / 1000 - GRACE_S && !listing->docker->site.context->closing)
        ask(listing->docker, "GET", current(listing)->id, "/json", on_inspected, listing);
    else
        end_listing(listing, NULL);
}

static int compare_use(const void *left, const void *right) {
    const struct pulled_image *a = left, *b = right;
    return a->used_s != b->used_s ? (a->used_s < b->used_s ? -1 : 1) : strcmp(a->id, b->id);
}

static void note_image(struct listing *listing, const json_t *image, const char *default_image) {
    scoped_json json_t *names = names_of(image);
    for (size_t i = 0; i < json_array_size(names); i++)
        note_name(listing, json_string_value(json_array_get(names, i)), true);
    struct pulled_image pulled = {value_get_text(image, "Id"), last_use_s(names), value_get_int(image, "Size", 0)};
    const char *digits = pulled.id ? text_after(pulled.id, "sha256:") : NULL;
    if (!digits)
        return;
    note_name(listing, pulled.id, true);
    note_name(listing, digits, true);
    json_object_setn_new(listing->present, digits, strnlen(digits, SHORT_ID_DIGITS), json_true());
    bool evicts = listing->docker->site.context->settings->image_cache_mb > 0;
    if (evicts && pulled.used_s >= 0 && !has_name(names, default_image, true)) {
        buffer_append(&listing->pulled, &pulled, sizeof pulled);
        listing->excess_bytes += pulled.bytes;
    }
}

static void on_piece(void *arg, const char *bytes, size_t len) {
    struct listing *listing = arg;
    if (listing->body.len <= LIST_MAX_BYTES)
        buffer_append(&listing->body, bytes, len);
}

static void on_images_listed(void *arg, const struct docker_answer *answer, const struct error *failure) {
    struct listing *listing = arg;
    listing->images = failure ? NULL : json_loadb(listing->body.data, listing->body.len, 0, NULL);
    buffer_free(&listing->body);
    if (!json_is_array(listing->images)) {
        struct error err;
        error_set(&err, ERROR_TRANSIENT, "the list of images is unreadable, or over %zu MiB", LIST_MAX_BYTES / MIB);
        end_listing(listing, failure ? failure : &err);
        return;
    }
    scoped_text char *default_image = default_name(listing->docker);
    for (size_t i = 0; i < json_array_size(listing->images); i++)
        note_image(listing, json_array_get(listing->images, i), default_image);
    if (listing->pulled.len)
        qsort(listing->pulled.data, listing->pulled.len / sizeof(struct pulled_image), sizeof(struct pulled_image),
              compare_use);
    evict(listing);
}

void docker_list_images(struct site *site, const struct text_list *sought, images_listed_fn *listed, void *arg) {
    struct listing *listing = memory_zeroed(sizeof *listing);
    *listing = (struct listing){.docker = (struct docker_site *)site,
                                .sought = sought,
                                .present = must(json_object()),
                                .excess_bytes = -(MIN(site->context->settings->image_cache_mb, INT64_MAX >> 20) << 20),
                                .listed = listed,
                                .arg = arg};
    docker_send(listing->docker, &(struct docker_request){.path = "/images/json", .data = on_piece}, on_images_listed,
                listing);
}
