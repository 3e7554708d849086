#include "worker/packages/wheel.h"

#include <ctype.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/packages/marker.h"
#include "worker/packages/name.h"
#include "worker/packages/specifier.h"

#define UNSUITED INT64_MAX

static const char *next_tag(const char *set) {
    const char *dot = strchr(set, '.');
    return dot ? dot + 1 : NULL;
}

/* Each of the three is a set, such as py2.py3. */
static int64_t best_rank(const struct target *target, const char *pythons, const char *abis, const char *platforms) {
    int64_t best = UNSUITED;
    for (const char *python = pythons; python; python = next_tag(python)) {
        for (const char *abi = abis; abi; abi = next_tag(abi)) {
            for (const char *platform = platforms; platform; platform = next_tag(platform)) {
                scoped_text char *tag = text_format("%.*s-%.*s-%.*s", (int)strcspn(python, "."), python,
                                                    (int)strcspn(abi, "."), abi, (int)strcspn(platform, "."), platform);
                int64_t rank = value_get_int(target->tags, tag, UNSUITED);
                best = rank < best ? rank : best;
            }
        }
    }
    return best;
}

/* NAME-VERSION[-BUILD]-PYTHON-ABI-PLATFORM.whl */
static bool read_filename(struct wheel *wheel, const char *filename, const char *name, const struct target *target) {
    size_t len = strspn(filename, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-+!");
    if (filename[len] || len < 4 || len > WHEEL_NAME_MAX_BYTES || strcmp(filename + len - 4, ".whl") != 0)
        return false;
    scoped_text char *stem = memory_copy(filename, len - 4);
    for (char *at = stem; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    char *parts[6], *rest = stem;
    size_t count = 0;
    while (rest && count < COUNT_OF(parts))
        parts[count++] = strsep(&rest, "-");
    if (rest || count < 5 || (count == 6 && !isdigit((unsigned char)*parts[2])))
        return false;
    scoped_text char *stated = name_normalise(parts[0], strlen(parts[0]));
    if (strcmp(stated, name) != 0 || !version_parse(&wheel->version, parts[1], strlen(parts[1])))
        return false;
    wheel->build = count == 6 ? strtoll(parts[2], NULL, 10) : -1;
    wheel->rank = best_rank(target, parts[count - 3], parts[count - 2], parts[count - 1]);
    return wheel->rank != UNSUITED;
}

/* Old releases state all sorts of things here, and pip ignores what it cannot read. */
static bool suits_python(const char *specifier, const struct target *target) {
    return !specifier || !specifier_is_valid(specifier) || specifier_matches(specifier, &target->python);
}

/* On a tie the earlier source keeps its place. */
static bool beats(const struct wheel *a, const struct wheel *b) {
    if (a->yanked != b->yanked)
        return b->yanked;
    return a->rank != b->rank ? a->rank < b->rank : a->build > b->build;
}

static void free_wheel(struct wheel *wheel) {
    free(wheel->filename);
    free(wheel->url);
    free(wheel->hash);
    free(wheel->metadata_hash);
    free(wheel->defect);
    metadata_clear(&wheel->metadata);
    free(wheel);
}

static bool is_file_of(const char *filename, const char *name) {
    scoped_text char *stem = name_normalise(filename, strlen(filename));
    size_t len = strlen(name);
    return strncmp(stem, name, len) == 0 && stem[len] == '-' && isdigit((unsigned char)stem[len + 1]);
}

struct wheel *wheels_offer(struct wheels *wheels, const char *name, const struct target *target,
                           const struct page_link *link) {
    struct wheel offer = {.yanked = link->yanked};
    if (!read_filename(&offer, link->filename, name, target) || !suits_python(link->requires_python, target)) {
        wheels->has_others |= is_file_of(link->filename, name);
        return NULL;
    }
    size_t at = 0;
    while (at < wheels->count && version_compare(&wheels->items[at]->version, &offer.version) > 0)
        at++;
    if (at < wheels->count && version_compare(&wheels->items[at]->version, &offer.version) == 0) {
        if (!beats(&offer, wheels->items[at]))
            return NULL;
        free_wheel(wheels->items[at]);
    } else {
        if (at == PROJECT_MAX_VERSIONS)
            return NULL;
        if (wheels->count == PROJECT_MAX_VERSIONS)
            free_wheel(wheels->items[--wheels->count]);
        wheels->items = must(reallocarray(wheels->items, wheels->count + 1, sizeof(struct wheel *)));
        memmove(wheels->items + at + 1, wheels->items + at, (wheels->count++ - at) * sizeof(struct wheel *));
    }
    offer.filename = text_copy(link->filename);
    offer.hash = text_copy(link->hash ? link->hash : "");
    offer.metadata_hash = link->metadata_hash ? text_copy(link->metadata_hash) : NULL;
    wheels->items[at] = memory_zeroed(sizeof offer);
    *wheels->items[at] = offer;
    return wheels->items[at];
}

void wheels_clear(struct wheels *wheels) {
    for (size_t i = 0; i < wheels->count; i++)
        free_wheel(wheels->items[i]);
    free(wheels->items);
    *wheels = (struct wheels){0};
}

static int check(struct wheel *wheel, const char *name, const struct target *target, struct error *err) {
    const struct metadata *metadata = &wheel->metadata;
    struct version stated;
    if (strcmp(metadata->name, name) != 0 || !version_parse(&stated, metadata->version, strlen(metadata->version)) ||
        version_compare(&stated, &wheel->version) != 0)
        return error_set(err, ERROR_INVALID, "its metadata has another name or version than its file");
    if (!suits_python(metadata->requires_python, target))
        return error_set(err, ERROR_INVALID, "it needs Python %.100s, and this is %s", metadata->requires_python,
                         target->python.text);
    for (size_t i = 0; i < metadata->requires.count; i++) {
        const char *marker = metadata->requires.items[i].marker;
        if (marker && marker_evaluate(marker, target->markers, "") < 0)
            return error_set(err, ERROR_INVALID, "its marker `%.100s` is malformed", marker);
    }
    return 0;
}

void wheel_examine(struct wheel *wheel, const char *name, const struct target *target, const char *text) {
    struct error err;
    if (metadata_parse(&wheel->metadata, text, &err) < 0 || check(wheel, name, target, &err) < 0)
        wheel->defect = text_copy(err.message);
}
