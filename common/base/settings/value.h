/* Parses and checks the value of one setting, by the kind and limits in its row. settings.c calls it for each flag,
 * variable and default. */
#pragma once

#include "common/base/settings.h"

#define SETTING_VARIABLE_SIZE 80

/* Parses text into the row's field of `values`; a list grows. The message does not name the setting. */
int setting_assign(const struct setting *row, void *values, const char *text, struct error *err);
void setting_clear(const struct setting *row, void *values);
void setting_variable(const struct setting *row, char out[SETTING_VARIABLE_SIZE]);
/* Adds each name=value between separators, and skips blanks and # comments. */
int setting_add_pairs(struct text_list *list, const char *text, const char *separators, struct error *err);
/* Decimal digits with an optional sign and point, in any locale. Returns what follows, or NULL. */
const char *setting_read_number(const char *text, double *number);
