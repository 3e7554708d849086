/* Whatever else names the backends agrees with their table: their code, and the schemas. */
#include "tests/unit/check.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/sandbox/sites.h"

#define AS_NAME(name, ...) #name,

static const char *const names[] = {BACKEND_TABLE(AS_NAME)};

static void each_row_has_a_whole_backend(void **state) {
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const struct backend *backend = sandboxes_backend(names[i]);
        assert_true(backend->open && backend->prepare && backend->create && backend->connect && backend->destroy &&
                    backend->list && backend->close && backend->remedy);
        assert_true(strlen(names[i]) < sizeof((struct sandbox_ref){0}).backend);
    }
}

/* Counts the properties named `backend` that list their values, at any depth, and checks each list. */
static size_t check_enums(json_t *schema, const json_t *expected) {
    const json_t *listed = value_get(value_get(schema, "backend"), "enum");
    assert_true(!listed || json_equal(listed, expected));
    size_t count = listed != NULL, index;
    const char *key;
    json_t *child;
    json_object_foreach (schema, key, child)
        count += check_enums(child, expected);
    json_array_foreach (schema, index, child)
        count += check_enums(child, expected);
    return count;
}

static void the_schemas_list_the_same_backends(void **state) {
    static const char *const paths[] = {"schemas/job.schema.json", "schemas/reply.schema.json"};
    scoped_json json_t *expected = must(json_array());
    for (size_t i = 0; i < COUNT_OF(names); i++)
        json_array_append_new(expected, json_string(names[i]));
    json_array_append_new(expected, json_null());
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        scoped_json json_t *schema = json_load_file(paths[i], 0, NULL);
        assert_int_equal(check_enums(schema, expected), 1);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_row_has_a_whole_backend),
        cmocka_unit_test(the_schemas_list_the_same_backends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
