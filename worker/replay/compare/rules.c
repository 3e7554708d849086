#include "worker/replay/compare/rules.h"

#include <ctype.h>
#include <math.h>

#include "common/base/memory.h"

/* POSIX has no \d, which is the first thing that people write. */
static void translate_pattern(const char *pattern, struct buffer *out) {
    bool in_brackets = false;
    buffer_append(out, "", 0);
    for (const char *at = pattern; *at; at++) {
        if (at[0] == '\\' && at[1] == 'd') {
            buffer_printf(out, in_brackets ? "0-9" : "[0-9]");
            at++;
        } else if (at[0] == '\\' && at[1] && !in_brackets) {
            buffer_append(out, at++, 2);
        } else {
            in_brackets = *at == '[' || (in_brackets && (*at != ']' || at[-1] == ':'));
            buffer_append(out, at, 1);
        }
    }
}

int rules_add_pattern(struct rules *rules, const char *pattern, struct error *err) {
    scoped_buffer struct buffer translated = {0};
    translate_pattern(pattern, &translated);
    rules->patterns = must(reallocarray(rules->patterns, rules->pattern_count + 1, sizeof *rules->patterns));
    regex_t *compiled = &rules->patterns[rules->pattern_count];
    int code = regcomp(compiled, slice_of_buffer(&translated).at, REG_EXTENDED);
    if (code) {
        char why[128];
        regerror(code, compiled, why, sizeof why);
        return error_set(err, ERROR_INVALID, "--ignore %.200s: %s", pattern, why);
    }
    rules->pattern_count++;
    return 0;
}

void rules_free(struct rules *rules) {
    for (size_t i = 0; i < rules->pattern_count; i++)
        regfree(&rules->patterns[i]);
    free(rules->patterns);
    rules->patterns = NULL;
    rules->pattern_count = 0;
}

static bool is_near(const struct rules *rules, double a, double b) {
    return isfinite(a - b) && fabs(a - b) <= rules->tolerance * fmax(1, fmax(fabs(a), fabs(b)));
}

/* Moves past a decimal number, which it returns; that is empty if there is none. */
static struct slice take_number(struct slice *text, bool *whole) {
    struct slice rest = *text, number = {text->at, 0};
    slice_take(&rest, "-");
    if (!slice_take_any(&rest, DIGITS))
        return number;
    size_t after_digits = rest.len;
    if (slice_take(&rest, "."))
        slice_take_any(&rest, DIGITS);
    struct slice exponent = rest;
    if (slice_take(&exponent, "e") || slice_take(&exponent, "E")) {
        slice_take(&exponent, slice_starts(exponent, "-") ? "-" : "+");
        rest = slice_take_any(&exponent, DIGITS) ? exponent : rest;
    }
    number.len = text->len - rest.len;
    *whole &= rest.len == after_digits;
    *text = rest;
    return number;
}

static double number_of(struct slice number) {
    scoped_text char *text = memory_copy(number.at, number.len);
    return strtod(text, NULL);
}

bool rules_same_text(const struct rules *rules, struct slice a, struct slice b) {
    if (rules->tolerance <= 0)
        return slice_equals(a, b);
    for (bool in_word = false; a.len && b.len;) {
        bool whole = true;
        struct slice x = in_word ? slice_of("") : take_number(&a, &whole), y = in_word ? x : take_number(&b, &whole);
        if (x.len || y.len) {
            if (!slice_equals(x, y) && (whole || !x.len || !y.len || !is_near(rules, number_of(x), number_of(y))))
                return false;
            continue;
        }
        if (*a.at != *b.at)
            return false;
        in_word = isalnum((unsigned char)*a.at) || *a.at == '_';
        a = slice_from(a, 1);
        b = slice_from(b, 1);
    }
    return !a.len && !b.len;
}

static bool same_strings(const struct rules *rules, const json_t *a, const json_t *b) {
    scoped_buffer struct buffer x = {0}, y = {0};
    rules_normalize(rules, slice_of_value(a), &x);
    rules_normalize(rules, slice_of_value(b), &y);
    return rules_same_text(rules, slice_of_buffer(&x), slice_of_buffer(&y));
}

bool rules_same_value(const struct rules *rules, const json_t *a, const json_t *b) {
    a = a ? a : json_null();
    b = b ? b : json_null();
    if (value_is_text(a) && value_is_text(b))
        return json_equal(a, b) || same_strings(rules, a, b);
    /* Tools that rewrite JSON turn 1.0 into 1. The value's text still tells them apart. */
    if (json_is_number(a) && json_is_number(b) && (json_is_real(a) || json_is_real(b)))
        return is_near(rules, json_number_value(a), json_number_value(b));
    if (json_is_array(a) && json_is_array(b) && json_array_size(a) == json_array_size(b)) {
        for (size_t i = 0; i < json_array_size(a); i++)
            if (!rules_same_value(rules, json_array_get(a, i), json_array_get(b, i)))
                return false;
        return true;
    }
    if (!json_is_object(a) || !json_is_object(b) || json_object_size(a) != json_object_size(b))
        return json_equal(a, b);
    const char *key;
    size_t len;
    json_t *item;
    json_object_keylen_foreach ((json_t *)a, key, len, item) {
        if (!json_object_getn(b, key, len) || !rules_same_value(rules, item, json_object_getn(b, key, len)))
            return false;
    }
    return true;
}
