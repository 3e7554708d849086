#include "worker/packages/requirement.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/packages/name.h"
#include "worker/packages/specifier.h"

#define BLANKS " \t"

static const char *after_blanks(const char *at) {
    return at + strspn(at, BLANKS);
}

/* `at` points just after the `[`. Returns what follows the `]`, or NULL if the list is malformed. */
static const char *take_extras(const char *at, struct text_list *extras) {
    for (at = after_blanks(at); *at != ']' || extras->count; at = after_blanks(at + 1)) {
        size_t len = name_length(at);
        if (!len)
            return NULL;
        scoped_text char *extra = name_normalise(at, len);
        text_list_add(extras, extra, strlen(extra));
        at = after_blanks(at + len);
        if (*at != ',')
            break;
    }
    return *at == ']' ? after_blanks(at + 1) : NULL;
}

/* A comma may end the list, but must follow a clause. */
static bool has_stray_comma(const char *specifier) {
    for (const char *at = specifier; (at = strchr(at, ',')); at++)
        if (at == specifier || *after_blanks(at + 1) == ',')
            return true;
    return false;
}

static const char *take_specifier(const char *at, char **specifier) {
    bool enclosed = *at == '(';
    at = after_blanks(at + enclosed);
    size_t len = strcspn(at, ";)");
    const char *end = at + len;
    while (len && strchr(BLANKS, at[len - 1]))
        len--;
    *specifier = memory_copy(at, len);
    if (enclosed != (*end == ')') || has_stray_comma(*specifier) || !specifier_is_valid(*specifier))
        return NULL;
    return after_blanks(end + enclosed);
}

/* A URL may hold a semicolon, so a blank must come before its marker. */
static const char *take_url(const char *at) {
    at = after_blanks(at + 1);
    return after_blanks(at + strcspn(at, BLANKS));
}

int requirement_parse(struct requirement *requirement, const char *text, size_t len, struct error *err) {
    *requirement = (struct requirement){0};
    if (len > REQUIREMENT_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "it is longer than %d bytes", REQUIREMENT_MAX_BYTES);
    for (size_t i = 0; i < len; i++)
        if (((unsigned char)text[i] < ' ' && text[i] != '\t') || (unsigned char)text[i] > '~')
            return error_set(err, ERROR_INVALID, "it must be one line of ASCII");
    requirement->text = memory_copy(text, len);
    const char *at = after_blanks(requirement->text);
    size_t name_len = name_length(at);
    if (!name_len)
        return error_set(err, ERROR_INVALID, "it must begin with a package's name");
    requirement->name = name_normalise(at, name_len);
    at = after_blanks(at + name_len);
    if (*at == '[' && !(at = take_extras(at + 1, &requirement->extras)))
        return error_set(err, ERROR_INVALID, "its extras must be like [one,two]");
    requirement->has_url = *at == '@';
    at = take_specifier(requirement->has_url ? take_url(at) : at, &requirement->specifier);
    if (!at || (*at && *at != ';'))
        return error_set(err, ERROR_INVALID, "after the name there may only be versions, like ==1.2 or >=1.2,<2");
    requirement->marker = *at ? text_copy(at + 1) : NULL;
    return 0;
}

void requirement_clear(struct requirement *requirement) {
    free(requirement->text);
    free(requirement->name);
    text_list_free(&requirement->extras);
    free(requirement->specifier);
    free(requirement->marker);
    *requirement = (struct requirement){0};
}

struct requirement *requirements_add(struct requirements *list, const char *text, size_t len, struct error *err) {
    list->items = must(reallocarray(list->items, list->count + 1, sizeof *list->items));
    if (requirement_parse(&list->items[list->count], text, len, err) == 0)
        return &list->items[list->count++];
    requirement_clear(&list->items[list->count]);
    return NULL;
}

void requirements_clear(struct requirements *list) {
    while (list->count)
        requirement_clear(&list->items[--list->count]);
    free(list->items);
    list->items = NULL;
}

const struct requirement *requirements_find(const struct requirements *list, const char *name) {
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i].name, name) == 0)
            return &list->items[i];
    return NULL;
}
