/* The table that ends docs/operating/configuration.md is the settings table. With --write, from the root, makes it so.
 */
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/settings.h"
#include "tests/unit/check.h"

#define PAGE "docs/operating/configuration.md"
#define HEADING "\n## All settings\n\n"

static bool rewrite;

static void the_manual_lists_every_setting(void **state) {
    static char page[256 * KIB];
    FILE *file = must(fopen(PAGE, "re"));
    assert_in_range(fread(page, 1, sizeof page - 1, file), 1, sizeof page - 2);
    assert_int_equal(fclose(file), 0);
    const char *heading = strstr(page, HEADING);
    assert_non_null(heading);
    scoped_buffer struct buffer wanted = {0};
    buffer_append(&wanted, page, (size_t)(heading - page) + strlen(HEADING));
    settings_markdown(&wanted);
    if (rewrite) {
        file = must(fopen(PAGE, "we"));
        assert_int_equal(fwrite(wanted.data, 1, wanted.len, file), wanted.len);
        assert_int_equal(fclose(file), 0);
    } else if (strcmp(page, wanted.data) != 0) {
        fail_msg(PAGE " is out of date: run build/tests/unit/test_configuration --write");
    }
}

int main(int argc, char **argv) {
    rewrite = argc > 1 && strcmp(argv[1], "--write") == 0;
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_manual_lists_every_setting)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
