#include "common/base/text_list.h"

#include <string.h>

#include "common/base/memory.h"

void text_list_add(struct text_list *list, const char *text, size_t len) {
    list->items = (char **)must(reallocarray((void *)list->items, list->count + 1, sizeof *list->items));
    list->items[list->count++] = memory_copy(text, len);
}

bool text_list_has(const struct text_list *list, const char *text) {
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->items[i], text) == 0)
            return true;
    return false;
}

json_t *text_list_value(const struct text_list *list) {
    json_t *array = must(json_array());
    for (size_t i = 0; i < list->count; i++)
        json_array_append_new(array, value_text(list->items[i], strlen(list->items[i])));
    return array;
}

void text_list_free(struct text_list *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free((void *)list->items);
    *list = (struct text_list){0};
}
