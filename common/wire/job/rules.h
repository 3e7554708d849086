/* The rules that the table in fields.c is built from. A rule checks one kind of value, such as a name, a path or a
 * list, and returns it in normal form. */
#pragma once

#include "common/wire/job.h"

/* Plain data stays this far inside the codec's limits, so that a frame can wrap the job. */
#define DATA_MAX_DEPTH 64
#define DATA_MAX_ITEMS 180000

/* One job being checked. */
struct reading {
    enum op op;
    enum encoding encoding;
    const char *namespace;
    size_t data_items;
    char where[200]; /* The failed field's path, built on the way back up. */
    struct error *err;
};

struct field;
/* Returns the value's normal form as a new reference, or NULL with err saying what the value "must" be. */
typedef json_t *rule_fn(struct reading *reading, const struct field *field, json_t *value);

struct field {
    const char *name;
    rule_fn *rule;
    unsigned ops, required;    /* Masks of the ops that take it (0 is all), and that need it. */
    double least, most;        /* Of a number, of text's bytes, or of a list's or a map's items. */
    bool is_level_2;           /* Release 0.1.0 does not know it. */
    const char *choices;       /* "a, b, c" */
    const struct field *inner; /* A list's or a map's item; or a record's fields, ended by one with no name. */
};

rule_fn rule_flag, rule_integer, rule_real, rule_choice;
rule_fn rule_any_text;   /* NULs too. */
rule_fn rule_text;       /* No NUL. */
rule_fn rule_printable;  /* No control character. */
rule_fn rule_name;       /* An id: printable text, or an integer as its digits. */
rule_fn rule_identifier; /* A name in code. */
rule_fn rule_path;       /* See paths.h. */
rule_fn rule_file_path;  /* Not one of the folders that paths start from. */
rule_fn rule_list, rule_record, rule_variables;
rule_fn rule_labels;     /* A map of texts, in which a null stays. */
rule_fn rule_attributes; /* A file's extended attributes. */
rule_fn rule_data, rule_data_map;

/* A mask of ops has a bit for each op, and three more that stand for every op with a trait in the table of op.h. */
#define OP_BIT(op) (1U << (op))
#define OPS_THAT_RUN_CODE OP_BIT(OP_COUNT)
#define OPS_THAT_NEED_SESSION OP_BIT(OP_COUNT + 1)
#define OPS_THAT_SIGNAL OP_BIT(OP_COUNT + 2)
_Static_assert(OP_COUNT + 2 < 32, "a mask of ops must fit an unsigned");

/* Says what is wrong, and returns NULL. */
PRINTF(2) json_t *rule_refuse(struct reading *reading, const char *format, ...);

const struct field *rule_find(const struct field *fields, const char *name, size_t len);
