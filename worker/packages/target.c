#include "worker/packages/target.h"

#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/packages/marker.h"

#define WORD_MAX_BYTES 32
#define MINOR_MAX 99
#define TEXTS_MAX_COUNT 10000
#define TEXT_MAX_BYTES 256

struct interpreter {
    const char *implementation, *abi, *machine, *libc;
    int major, minor, micro, libc_major, libc_minor;
    struct text_list platforms;
};

static const char *read_word(const json_t *python, const char *key) {
    const char *word = value_get_text(python, key);
    size_t len = word ? strspn(word, "abcdefghijklmnopqrstuvwxyz0123456789_") : 0;
    return len && len <= WORD_MAX_BYTES && !word[len] ? word : NULL;
}

static bool read_number(const json_t *python, const char *key, size_t index, int *number) {
    const json_t *value = json_array_get(value_get(python, key), index);
    *number = (int)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0 && json_integer_value(value) <= MINOR_MAX;
}

static json_t *copy_texts(json_t *map) {
    json_t *copy = must(json_object()), *value;
    const char *key;
    json_object_foreach (map, key, value)
        if (value_is_text(value) && json_string_length(value) <= TEXT_MAX_BYTES && strlen(key) <= TEXT_MAX_BYTES &&
            json_object_size(copy) < TEXTS_MAX_COUNT)
            json_object_set_new(copy, key, json_string(json_string_value(value)));
    return copy;
}

static void read_needs(struct target *target, json_t *needs) {
    const char *dependant;
    json_t *texts;
    json_object_foreach (needs, dependant, texts) {
        for (size_t i = 0; i < json_array_size(texts) && target->needs.count < TEXTS_MAX_COUNT; i++) {
            const json_t *text = json_array_get(texts, i);
            struct error ignored;
            if (!value_is_text(text) || !value_get(target->installed, dependant) ||
                !requirements_add(&target->needs, json_string_value(text), json_string_length(text), &ignored))
                continue;
            struct requirement *need = &target->needs.items[target->needs.count - 1];
            if (*need->specifier && (!need->marker || marker_evaluate(need->marker, target->markers, "") > 0))
                text_list_add(&target->dependants, dependant, strlen(dependant));
            else
                requirement_clear(&target->needs.items[--target->needs.count]);
        }
    }
}

static void add_platform(struct interpreter *it, char *kind) {
    scoped_text char *taken = kind, *platform = text_format("%s_%s", taken, it->machine);
    text_list_add(&it->platforms, platform, strlen(platform));
}

static void list_platforms(struct interpreter *it) {
    add_platform(it, text_copy("linux"));
    bool x86 = strcmp(it->machine, "x86_64") == 0 || strcmp(it->machine, "i686") == 0;
    for (int minor = it->libc_minor; minor >= 0; minor--) {
        if (strcmp(it->libc, "musl") == 0) {
            add_platform(it, text_format("musllinux_%d_%d", it->libc_major, minor));
        } else if (it->libc_major == 2 && minor >= (x86 ? 5 : 17)) {
            add_platform(it, text_format("manylinux_2_%d", minor));
            if (minor == 17 || minor == 12 || minor == 5)
                add_platform(it, text_format("manylinux%d", minor == 17 ? 2014 : minor == 12 ? 2010 : 1));
        }
    }
}

/* With a negative minor, the major version alone. Without platforms, `any`. */
static void add_tags(json_t *tags, const char *implementation, int major, int minor, const char *abi,
                     const struct text_list *platforms) {
    for (size_t i = 0; i < (platforms ? platforms->count : 1); i++) {
        const char *platform = platforms ? platforms->items[i] : "any";
        scoped_text char *tag = minor < 0 ? text_format("%s%d-%s-%s", implementation, major, abi, platform)
                                          : text_format("%s%d%d-%s-%s", implementation, major, minor, abi, platform);
        if (!json_object_get(tags, tag))
            json_object_set_new(tags, tag, json_integer((json_int_t)json_object_size(tags)));
    }
}

static void add_pure_tags(json_t *tags, const struct interpreter *it, const struct text_list *platforms) {
    add_tags(tags, "py", it->major, it->minor, "none", platforms);
    add_tags(tags, "py", it->major, -1, "none", platforms);
    for (int minor = it->minor - 1; minor >= 0; minor--)
        add_tags(tags, "py", it->major, minor, "none", platforms);
}

/* In the order of PEP 425, as the `packaging` library has it. */
static json_t *list_tags(const struct interpreter *it) {
    json_t *tags = must(json_object());
    bool cpython = strcmp(it->implementation, "cp") == 0;
    const char *stable_abi = strchr(it->abi, 't') ? "abi3t" : "abi3"; /* Free-threaded builds use abi3t. */
    add_tags(tags, it->implementation, it->major, it->minor, it->abi, &it->platforms);
    if (cpython)
        add_tags(tags, "cp", it->major, it->minor, stable_abi, &it->platforms);
    add_tags(tags, it->implementation, it->major, it->minor, "none", &it->platforms);
    for (int minor = it->minor - 1; cpython && minor >= 2; minor--)
        add_tags(tags, "cp", it->major, minor, stable_abi, &it->platforms);
    add_pure_tags(tags, it, &it->platforms);
    add_tags(tags, it->implementation, it->major, cpython ? it->minor : -1, "none", NULL);
    add_pure_tags(tags, it, NULL);
    return tags;
}

int target_read(struct target *target, const json_t *python, struct error *err) {
    *target = (struct target){0};
    struct interpreter it = {.implementation = read_word(python, "implementation"),
                             .abi = read_word(python, "abi"),
                             .machine = read_word(python, "machine"),
                             .libc = read_word(python, "libc")};
    if (!it.implementation || !it.abi || !it.machine || !it.libc || !read_number(python, "version", 0, &it.major) ||
        !read_number(python, "version", 1, &it.minor) || !read_number(python, "version", 2, &it.micro) ||
        !read_number(python, "libc_version", 0, &it.libc_major) ||
        !read_number(python, "libc_version", 1, &it.libc_minor))
        return error_set(err, ERROR_INVALID, "the sandbox's description of its Python is malformed");
    scoped_text char *version = text_format("%d.%d.%d", it.major, it.minor, it.micro);
    version_parse(&target->python, version, strlen(version));
    (void)snprintf(target->label, sizeof target->label, "Python %s (%s, %s, %s %d.%d)", version, it.abi, it.machine,
                   it.libc, it.libc_major, it.libc_minor);
    target->markers = copy_texts(value_get(python, "markers"));
    target->installed = copy_texts(value_get(python, "installed"));
    read_needs(target, value_get(python, "needs"));
    list_platforms(&it);
    target->tags = list_tags(&it);
    text_list_free(&it.platforms);
    return 0;
}

void target_clear(struct target *target) {
    json_decref(target->markers);
    json_decref(target->installed);
    json_decref(target->tags);
    requirements_clear(&target->needs);
    text_list_free(&target->dependants);
    *target = (struct target){0};
}
