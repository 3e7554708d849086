#include "common/wire/job/rules.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/attributes.h"
#include "common/wire/job/paths.h"

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

json_t *rule_refuse(struct reading *reading, const char *format, ...) {
    char text[sizeof reading->err->message];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    error_set(reading->err, ERROR_INVALID, "%s", text);
    return NULL;
}

static json_t *rule_blame(struct reading *reading, const char *name) {
    char path[sizeof reading->where];
    bool dot = *reading->where && *reading->where != '[';
    (void)snprintf(path, sizeof path, "%.64s%s%s", *name ? name : "\"\"", dot ? "." : "", reading->where);
    memcpy(reading->where, path, sizeof path);
    return NULL;
}

static const char *kind_of(const json_t *value) {
    static const char *const kinds[] = {
        [JSON_OBJECT] = "a map",  [JSON_ARRAY] = "a list", [JSON_STRING] = "text", [JSON_INTEGER] = "an integer",
        [JSON_REAL] = "a number", [JSON_TRUE] = "true",    [JSON_FALSE] = "false", [JSON_NULL] = "null",
    };
    if (value_is_opaque(value))
        return "something that JSON cannot hold (an extension, NaN, infinity, an integer past 2^63, text that is not "
               "UTF-8, or a key that is not text)";
    return value_is_binary(value) ? "binary data" : kinds[json_typeof(value)];
}

static json_t *wrong_type(struct reading *reading, const char *expected, const json_t *value) {
    return rule_refuse(reading, "must be %s, not %s", expected, kind_of(value));
}

static bool in_range(struct reading *reading, const struct field *field, double number, const char *unit) {
    if (number >= field->least && number <= field->most)
        return true;
    bool low = number < field->least;
    rule_refuse(reading, "must %s at %s %.16g%s, not %.16g", *unit ? "have" : "be", low ? "least" : "most",
                low ? field->least : field->most, unit, number);
    return false;
}

json_t *rule_flag(struct reading *reading, const struct field *field, json_t *value) {
    return json_is_boolean(value) ? value : wrong_type(reading, "true or false", value);
}

json_t *rule_real(struct reading *reading, const struct field *field, json_t *value) {
    if (!json_is_number(value))
        return wrong_type(reading, "a number", value);
    double number = json_number_value(value);
    return in_range(reading, field, number, "") ? must(json_real(number)) : NULL;
}

/* 5.0 counts, as in JSON Schema. Every limit is below 2^53, so a double holds the number exactly. */
json_t *rule_integer(struct reading *reading, const struct field *field, json_t *value) {
    if (!json_is_number(value))
        return wrong_type(reading, "a whole number", value);
    double number = json_number_value(value);
    if (!in_range(reading, field, number, ""))
        return NULL;
    if ((double)(int64_t)number != number)
        return rule_refuse(reading, "must be a whole number, not %g", number);
    return must(json_integer((int64_t)number));
}

json_t *rule_any_text(struct reading *reading, const struct field *field, json_t *value) {
    return value_is_text(value) ? json_incref(value) : wrong_type(reading, "text", value);
}

static bool is_text(struct reading *reading, const struct field *field, const json_t *value) {
    if (!value_is_text(value))
        return wrong_type(reading, "text", value);
    if (strlen(json_string_value(value)) != json_string_length(value))
        return rule_refuse(reading, "must not hold a NUL");
    return in_range(reading, field, (double)json_string_length(value), " bytes");
}

json_t *rule_text(struct reading *reading, const struct field *field, json_t *value) {
    return is_text(reading, field, value) ? json_incref(value) : NULL;
}

json_t *rule_choice(struct reading *reading, const struct field *field, json_t *value) {
    if (!value_is_text(value))
        return wrong_type(reading, "text", value);
    for (const char *choice = field->choices; *choice; choice += strspn(choice, ", ")) {
        size_t len = strcspn(choice, ",");
        if (len == json_string_length(value) && memcmp(choice, json_string_value(value), len) == 0)
            return json_incref(value);
        choice += len;
    }
    return rule_refuse(reading, "must be one of %s, not \"%.64s\"", field->choices, json_string_value(value));
}

json_t *rule_printable(struct reading *reading, const struct field *field, json_t *value) {
    if (!is_text(reading, field, value))
        return NULL;
    for (const unsigned char *at = (const unsigned char *)json_string_value(value); *at; at++)
        if (*at < ' ' || *at == 0x7F || (*at == 0xC2 && at[1] < 0xA0))
            return rule_refuse(reading, "must not hold a control character");
    return json_incref(value);
}

json_t *rule_name(struct reading *reading, const struct field *field, json_t *value) {
    if (json_is_integer(value))
        return must(json_sprintf("%" JSON_INTEGER_FORMAT, json_integer_value(value)));
    /* Some encoders write a large integer as a float. */
    double real = json_real_value(value);
    if (json_is_real(value) && real > -0x1p53 && real < 0x1p53 && (double)(int64_t)real == real)
        return must(json_sprintf("%" PRId64, (int64_t)real));
    size_t len;
    const unsigned char *bytes = (const unsigned char *)value_bytes(value, &len);
    if (!value_is_opaque(value) || bytes[0] != 0xCF)
        return rule_printable(reading, field, value);
    uint64_t number = 0; /* MessagePack's uint 64. */
    for (size_t i = 1; i < len; i++)
        number = number << 8 | bytes[i];
    return must(json_sprintf("%" PRIu64, number));
}

static bool is_identifier(const char *text, size_t len) {
    return len <= NAME_MAX_BYTES && strspn(text, LETTERS) > 0 && strspn(text, LETTERS "0123456789") == len;
}

json_t *rule_identifier(struct reading *reading, const struct field *field, json_t *value) {
    if (!value_is_text(value))
        return wrong_type(reading, "text", value);
    if (!is_identifier(json_string_value(value), json_string_length(value)))
        return rule_refuse(reading, "must be 1 to %d letters, digits and _, with no digit first", NAME_MAX_BYTES);
    return json_incref(value);
}

json_t *rule_path(struct reading *reading, const struct field *field, json_t *value) {
    if (!is_text(reading, &(struct field){.most = PATH_MAX_BYTES}, value))
        return NULL;
    return job_path_normalise(json_string_value(value), reading->err);
}

json_t *rule_file_path(struct reading *reading, const struct field *field, json_t *value) {
    scoped_json json_t *path = rule_path(reading, field, value);
    if (value_equals_text(path, ".") || value_equals_text(path, WORKSPACE))
        return rule_refuse(reading, "must name something inside " WORKSPACE ", not the workspace itself");
    if (value_equals_text(path, "/") || value_equals_text(path, "~"))
        return rule_refuse(reading, "must name something inside %s, not that folder itself", json_string_value(path));
    return json_incref(path);
}

static json_t *blame_index(struct reading *reading, size_t index) {
    char name[32];
    (void)snprintf(name, sizeof name, "[%zu]", index);
    return rule_blame(reading, name);
}

json_t *rule_list(struct reading *reading, const struct field *field, json_t *value) {
    if (!json_is_array(value))
        return wrong_type(reading, "a list", value);
    if (!in_range(reading, field, (double)json_array_size(value), " items"))
        return NULL;
    size_t index;
    json_t *item;
    json_array_foreach (value, index, item)
        if (json_array_set_new(value, index, field->inner->rule(reading, field->inner, item)) < 0)
            return blame_index(reading, index);
    return json_incref(value);
}

json_t *rule_variables(struct reading *reading, const struct field *field, json_t *value) {
    if (!json_is_object(value))
        return wrong_type(reading, "a map", value);
    if (!in_range(reading, field, (double)json_object_size(value), " items"))
        return NULL;
    const char *key;
    size_t len;
    json_t *item;
    json_object_keylen_foreach (value, key, len, item) {
        scoped_json json_t *checked =
            is_identifier(key, len)
                ? field->inner->rule(reading, field->inner, item)
                : rule_refuse(reading, "must be named by 1 to %d letters, digits and _, with no digit first",
                              NAME_MAX_BYTES);
        if (!checked)
            return rule_blame(reading, key);
    }
    return json_incref(value);
}

/* A map from printable names to texts, of at most most_bytes in all. */
static json_t *text_map(struct reading *reading, const struct field *field, json_t *value, size_t most_bytes) {
    if (!json_is_object(value))
        return wrong_type(reading, "a map", value);
    if (!in_range(reading, field, (double)json_object_size(value), " items"))
        return NULL;
    const char *key;
    size_t len, bytes = 0;
    json_t *item;
    json_object_keylen_foreach (value, key, len, item) {
        scoped_json json_t *name = must(json_stringn_nocheck(key, len));
        scoped_json json_t *checked =
            rule_printable(reading, &(struct field){.least = 1, .most = NAME_MAX_BYTES}, name);
        if (!checked)
            return rule_refuse(reading, "must have names of 1 to %d bytes, with no control character", NAME_MAX_BYTES);
        if (!json_is_null(item) && !is_text(reading, field->inner, item))
            return rule_blame(reading, key);
        bytes += len + json_string_length(item);
    }
    if (bytes > most_bytes)
        return rule_refuse(reading, "must have at most %zu bytes of names and values, not %zu", most_bytes, bytes);
    return json_incref(value);
}

json_t *rule_labels(struct reading *reading, const struct field *field, json_t *value) {
    return text_map(reading, field, value, LABELS_MAX_BYTES);
}

json_t *rule_attributes(struct reading *reading, const struct field *field, json_t *value) {
    scoped_json json_t *map = text_map(reading, field, value, ATTRIBUTES_MAX_BYTES);
    const char *name;
    json_t *item;
    json_object_foreach (map, name, item) {
        if (strncmp(name, ATTRIBUTE_PREFIX, strlen(ATTRIBUTE_PREFIX)) != 0 || !name[strlen(ATTRIBUTE_PREFIX)])
            rule_refuse(reading, "must be named \"" ATTRIBUTE_PREFIX "\" and then a name");
        else if (json_is_null(item))
            wrong_type(reading, "text", item);
        else
            continue;
        return rule_blame(reading, name);
    }
    return json_incref(map);
}

const struct field *rule_find(const struct field *fields, const char *name, size_t len) {
    for (; fields->name; fields++)
        if (*fields->name == *name && strlen(fields->name) == len && memcmp(fields->name, name, len) == 0)
            return fields;
    return NULL;
}

/* The bits of a mask that select this op. */
static unsigned bits_of(enum op op) {
    const struct op_traits *traits = op_traits(op);
    return OP_BIT(op) | (traits->runs_code ? OPS_THAT_RUN_CODE : 0) |
           (traits->needs_session ? OPS_THAT_NEED_SESSION : 0) | (traits->signal ? OPS_THAT_SIGNAL : 0);
}

static bool applies(const struct reading *reading, const struct field *field) {
    return !field->ops || field->ops & bits_of(reading->op);
}

static void refuse_unknown(struct reading *reading, const struct field *fields, const char *name) {
    for (; fields->name; fields++) {
        if (strlen(name) >= 3 && applies(reading, fields) && strncmp(fields->name, name, strlen(name)) == 0) {
            rule_refuse(reading, "unknown field; did you mean %s?", fields->name);
            return;
        }
        const struct field *inner = fields->rule == rule_record ? rule_find(fields->inner, name, strlen(name)) : NULL;
        if (inner) {
            rule_refuse(reading, "unknown field; did you mean %s.%s?", fields->name, inner->name);
            return;
        }
    }
    rule_refuse(reading, "unknown field");
}

json_t *rule_record(struct reading *reading, const struct field *field, json_t *value) {
    if (!json_is_object(value))
        return wrong_type(reading, "a map", value);
    for (void *at = json_object_iter(value), *next; at; at = next) {
        next = json_object_iter_next(value, at);
        const char *key = json_object_iter_key(at);
        const struct field *member = rule_find(field->inner, key, json_object_iter_key_len(at));
        json_t *item = json_object_iter_value(at), *normal = NULL;
        if (member && json_is_null(item)) {
            json_object_del(value, member->name);
            continue;
        }
        if (!member)
            refuse_unknown(reading, field->inner, key);
        else if (!applies(reading, member))
            rule_refuse(reading, "not a field of op %s", op_name(reading->op));
        else
            normal = member->rule(reading, member, item);
        if (!normal)
            return rule_blame(reading, key);
        json_object_iter_set_new(value, at, normal);
    }
    unsigned op_bits = bits_of(reading->op);
    for (const struct field *member = field->inner; member->name; member++) {
        if (member->required & op_bits && !json_object_get(value, member->name)) {
            rule_refuse(reading, "required by op %s", op_name(reading->op));
            return rule_blame(reading, member->name);
        }
    }
    return json_incref(value);
}

static bool is_plain(struct reading *reading, json_t *value, size_t depth) {
    if (++reading->data_items > DATA_MAX_ITEMS)
        return rule_refuse(reading, "a job's data must have at most %d values", DATA_MAX_ITEMS);
    if (json_is_string(value))
        return value_is_text(value) || rule_refuse(reading, "must be plain data, but holds %s", kind_of(value));
    if ((json_is_array(value) || json_is_object(value)) && depth == DATA_MAX_DEPTH)
        return rule_refuse(reading, "must be nested at most %d levels deep", DATA_MAX_DEPTH);
    size_t index, len;
    const char *key;
    json_t *item;
    json_array_foreach (value, index, item)
        if (!is_plain(reading, item, depth + 1))
            return false;
    json_object_keylen_foreach (value, key, len, item) {
        if (strlen(key) != len)
            return rule_refuse(reading, "must have no NUL in a key");
        if (!is_plain(reading, item, depth + 1))
            return false;
    }
    return true;
}

json_t *rule_data(struct reading *reading, const struct field *field, json_t *value) {
    return is_plain(reading, value, 0) ? json_incref(value) : NULL;
}

json_t *rule_data_map(struct reading *reading, const struct field *field, json_t *value) {
    return json_is_object(value) ? rule_data(reading, field, value) : wrong_type(reading, "a map", value);
}
