/* A growing list of strings, each of which it owns. It holds list settings, a program's arguments and the like. All
 * zeroes is an empty list. */
#pragma once

#include "common/base/value.h"

struct text_list {
    char **items;
    size_t count;
};

void text_list_add(struct text_list *list, const char *text, size_t len); /* Copies. */
bool text_list_has(const struct text_list *list, const char *text);
json_t *text_list_value(const struct text_list *list); /* A new array. */
void text_list_free(struct text_list *list);
