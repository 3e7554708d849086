#include "common/base/settings/value.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/base/memory.h"
#include "common/base/utf8.h"

#define NUMBER_MAX 1e12 /* Leaves room to add to a clock, or to turn megabytes into bytes. */
#define BLANKS " \t\r\n"

static const struct {
    const char *name;
    int64_t ms;
} units[] = {{"d", 86400000}, {"h", 3600000}, {"m", 60000}, {"s", 1000}, {"ms", 1}, {"", 1000}};

const char *setting_read_number(const char *text, double *number) {
    const char *at = text + (*text == '-');
    double digits = 0, scale = 1;
    bool point = false, any = false;
    for (; isdigit((unsigned char)*at) || (*at == '.' && !point); at++) {
        if (*at == '.') {
            point = true;
        } else if (scale < 1e15) {
            digits = digits * 10 + (*at - '0');
            scale *= point ? 10 : 1;
            any = true;
        }
    }
    *number = (*text == '-' ? -digits : digits) / scale;
    return any && digits / scale <= NUMBER_MAX ? at : NULL;
}

bool duration_parse(const char *text, int64_t *ms) {
    double number;
    const char *unit = setting_read_number(text, &number);
    for (size_t i = 0; unit && number >= 0 && i < COUNT_OF(units); i++) {
        double exact = number * (double)units[i].ms;
        if (strcmp(unit, units[i].name) == 0 && exact <= NUMBER_MAX) {
            *ms = exact > 0 && exact < 1 ? 1 : (int64_t)(exact * 2 + 1) / 2;
            return true;
        }
    }
    return false;
}

void duration_format(char out[32], int64_t ms) {
    size_t i = 0;
    while (ms % units[i].ms)
        i++;
    (void)snprintf(out, 32, "%" PRId64 "%s", ms / units[i].ms, ms ? units[i].name : "s");
}

static int refuse(const struct setting *row, const char *text, const char *expected, struct error *err) {
    if (row->secret)
        return error_set(err, ERROR_INVALID, "expected %s", expected);
    return error_set(err, ERROR_INVALID, "expected %s, not \"%.80s\"", expected, text);
}

static int check_range(const struct setting *row, const char *text, double number, struct error *err) {
    bool low = number < row->least;
    if (!low && (row->most == 0 || number <= row->most))
        return 0;
    double bound = low ? row->least : row->most;
    char shown[32], expected[48];
    if (row->kind == SETTING_DURATION)
        duration_format(shown, (int64_t)bound);
    else
        (void)snprintf(shown, sizeof shown, "%.15g", bound);
    (void)snprintf(expected, sizeof expected, "at %s %s", low ? "least" : "most", shown);
    return refuse(row, text, expected, err);
}

static int choice_index(const char *choices, const char *text) {
    for (int index = 0; *choices; index++) {
        size_t len = strcspn(choices, "|");
        if (strlen(text) == len && memcmp(text, choices, len) == 0)
            return index;
        choices += len + (choices[len] == '|');
    }
    return -1;
}

static int check_text(const struct setting *row, const char *text, struct error *err) {
    if (row->choices && choice_index(row->choices, text) < 0)
        return refuse(row, text, row->choices, err);
    const char *expected = row->check ? row->check(text) : NULL;
    return expected ? refuse(row, text, expected, err) : 0;
}

/* A copy of the text up to the next separator, without blanks around it. Moves *text past the separator. */
static char *next_item(const char **text, const char *separators) {
    const char *start = *text, *end = start + strcspn(start, separators);
    *text = end + (*end != '\0');
    while (start < end && strchr(BLANKS, *start))
        start++;
    while (start < end && strchr(BLANKS, end[-1]))
        end--;
    return memory_copy(start, (size_t)(end - start));
}

static int add_items(const struct setting *row, struct text_list *list, const char *text, struct error *err) {
    while (*text) {
        scoped_text char *item = next_item(&text, ",");
        if (!*item || text_list_has(list, item))
            continue;
        if (check_text(row, item, err) < 0)
            return -1;
        text_list_add(list, item, strlen(item));
    }
    return 0;
}

int setting_add_pairs(struct text_list *list, const char *text, const char *separators, struct error *err) {
    for (size_t number = 1; *text; number++) {
        scoped_text char *item = next_item(&text, separators);
        if (!*item || *item == '#')
            continue;
        const char *value = item;
        scoped_text char *name = next_item(&value, "=");
        if (!*name || !strchr(item, '='))
            return *separators ? error_set(err, ERROR_INVALID, "entry %zu: expected name=value", number)
                               : error_set(err, ERROR_INVALID, "expected name=value");
        scoped_text char *pair = text_format("%s=%s", name, value + strspn(value, BLANKS));
        text_list_add(list, pair, strlen(pair));
    }
    return 0;
}

static int assign_flag(const struct setting *row, bool *field, const char *text, struct error *err) {
    static const char *const words[] = {"false", "true", "0", "1", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *field = i % 2;
            return 0;
        }
    }
    return refuse(row, text, "true or false", err);
}

static int assign_number(const struct setting *row, void *field, const char *text, struct error *err) {
    double number;
    const char *rest = setting_read_number(text, &number);
    bool whole = row->kind == SETTING_INTEGER;
    if (!rest || *rest || (whole && strchr(text, '.')))
        return refuse(row, text, whole ? "a whole number" : "a number", err);
    if (whole)
        *(int64_t *)field = (int64_t)number;
    else
        *(double *)field = number;
    return check_range(row, text, number, err);
}

int setting_assign(const struct setting *row, void *values, const char *text, struct error *err) {
    void *field = (char *)values + row->at;
    if (!utf8_is_valid(text, strlen(text)))
        return error_set(err, ERROR_INVALID, "expected UTF-8 text");
    switch (row->kind) {
    case SETTING_TEXT:
        free(*(char **)field);
        *(char **)field = text_copy(text);
        return check_text(row, text, err);
    case SETTING_FLAG:
        return assign_flag(row, field, text, err);
    case SETTING_INTEGER:
    case SETTING_REAL:
        return assign_number(row, field, text, err);
    case SETTING_DURATION:
        if (!duration_parse(text, field))
            return refuse(row, text, "a duration such as 500ms, 30s, 5m, 1h or 7d", err);
        return check_range(row, text, (double)*(int64_t *)field, err);
    case SETTING_CHOICE:
        *(int *)field = choice_index(row->choices, text);
        return check_text(row, text, err);
    case SETTING_LIST:
        return add_items(row, field, text, err);
    case SETTING_PAIRS:
        return setting_add_pairs(field, text, "", err);
    case SETTING_TEXTS:
        text_list_add(field, text, strlen(text));
        return 0;
    }
    abort();
}

void setting_clear(const struct setting *row, void *values) {
    void *field = (char *)values + row->at;
    if (row->kind == SETTING_TEXT) {
        free(*(char **)field);
        *(char **)field = NULL;
    } else if (row->kind == SETTING_LIST || row->kind == SETTING_PAIRS || row->kind == SETTING_TEXTS) {
        text_list_free(field);
    }
}

void setting_variable(const struct setting *row, char out[SETTING_VARIABLE_SIZE]) {
    (void)snprintf(out, SETTING_VARIABLE_SIZE, "SANDFLEET_%s", row->flag);
    for (char *at = out; *at; at++)
        *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
}
