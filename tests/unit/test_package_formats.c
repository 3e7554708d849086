/* Python's packaging formats, as the resolver reads them. */
#include <string.h>

#include "common/base/memory.h"
#include "tests/unit/check.h"
#include "tests/unit/python_target.h"
#include "worker/packages/marker.h"
#include "worker/packages/specifier.h"
#include "worker/packages/wheel.h"

static struct version version_of(const char *text) {
    struct version version;
    if (!version_parse(&version, text, strlen(text)))
        fail_msg("%s is not read as a version", text);
    return version;
}

static int compare(const char *a, const char *b) {
    struct version left = version_of(a), right = version_of(b);
    return version_compare(&left, &right);
}

static void versions_are_ordered_however_they_are_spelt(void **state) {
    static const char *const rising[] = {
        "0.9",   "2.dev1", "2a1.dev3", "2a1", "2a1.post1",    "2a10",    "2b1",   "2rc1", "2",    "2+abc", "2+abc.1",
        "2+abd", "2+9",    "2+10",     "2-0", "2.post1.dev0", "2.post1", "2.0.1", "2.9",  "2.10", "2024",  "1!0"};
    for (size_t i = 0; i < COUNT_OF(rising); i++)
        for (size_t j = 0; j < COUNT_OF(rising); j++)
            if (compare(rising[i], rising[j]) != (i > j) - (i < j))
                fail_msg("%s and %s", rising[i], rising[j]);
    static const char *const same[][2] = {{"1", " V01.0.0\n"}, {"1rc0", "1-Preview"}, {"1a2", "1_alpha.2"},
                                          {"1.post3", "1-3"},  {"1.post0", "1rev"},   {"0!1.dev0", "1dev"},
                                          {"1+a.01", "1+A-1"}};
    for (size_t i = 0; i < COUNT_OF(same); i++)
        assert_int_equal(compare(same[i][0], same[i][1]), 0);
    static const char *const bad[] = {"",
                                      "v",
                                      "1.",
                                      ".1",
                                      "1..2",
                                      "1+",
                                      "1+a..b",
                                      "1!",
                                      "1 2",
                                      "1x",
                                      "1.dev1a1",
                                      "1.*",
                                      "9999999999999999999",
                                      "1.2.3.4.5.6.7.8.9.10.11.12.13.14.15.16.17"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        if (version_parse(&(struct version){0}, bad[i], strlen(bad[i])))
            fail_msg("%s is read as a version", bad[i]);
}

static void specifiers_take_and_leave_the_right_versions(void **state) {
    static const char *const rows[][3] = {
        /* The specifier, a version that it takes, and one that it leaves. */
        {"==1.4", "1.4.0+mine", "1.4.1"}, {"==1.4+a", "1.4+a", "1.4"},   {"==1.4.*", "1.4rc1", "1.40"},
        {"==1.0.*", "1", "1!1.0"},        {"!=1.4.*", "1.5", "1.4.9"},   {"~=1.4", "1.99", "2.0"},
        {"~=1.4.2", "1.4.9", "1.5"},      {"~=1.4.2", "1.4.2", "1.4.1"}, {"<2", "1.9rc1", "2.0rc1"},
        {"<2rc2", "2rc1", "2rc2"},        {">2", "2.0.1", "2.post1"},    {">2", "3", "2+mine"},
        {">2.post1", "2.post2", "2"},     {"<=2", "2+mine", "2.post0"},  {"===1.0", "1.0", "1.0.0"},
        {" >= 1 , < 3 ,", "2", "3"},      {">=1,!=2", "1", "2.0"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        struct version taken = version_of(rows[i][1]), left = version_of(rows[i][2]);
        if (!specifier_matches(rows[i][0], &taken) || specifier_matches(rows[i][0], &left))
            fail_msg("%s with %s and %s", rows[i][0], rows[i][1], rows[i][2]);
    }
    static const char *const bad[] = {"1", "=1", "==", "~=1", ">=1.*", ">1+a", "==1a1.*", ">=1 <2", "=>1", "^1"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        if (specifier_is_valid(bad[i]))
            fail_msg("%s is valid", bad[i]);
    assert_true(specifier_names_prerelease("<9,>=1b1") && !specifier_names_prerelease("!=1b1"));
    assert_true(specifier_is_exact(">0,==1") && !specifier_is_exact("==1.*"));
}

static void markers_are_true_false_or_malformed(void **state) {
    static const struct {
        const char *text;
        int expected;
    } rows[] = {
        {"python_version > '3.9'", 1},
        {"'3.9' >= python_version", 0},
        {"python_version=='3.*'and(sys.platform!=\"win32\")", 1},
        {"sys_platform == 'linux' or sys_platform == 'a' and python_version < '3'", 1},
        {"(sys_platform == 'linux' or sys_platform == 'a') and python_version < '3'", 0},
        {"'lin' in sys_platform and sys_platform not  in 'win32 cygwin'", 1},
        {"extra == 'Fast.IO'", 1},
        {"extra == 'fast'", 0},
        {"platform_release >= '20'", 0},
        {"", -1},
        {"colour == 'red'", -1},
        {"sys_platformin 'linux'", -1},
        {"sys_platform ~= 'linux'", -1},
        {"sys_platform == 'linux", -1},
        {"(sys_platform == 'linux'", -1},
        {"sys_platform == 'linux' or", -1},
    };
    struct target target;
    assert_int_equal(python_target(&target, "{}"), 0);
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        if (marker_evaluate(rows[i].text, target.markers, "fast-io") != rows[i].expected)
            fail_msg("%s is not %d", rows[i].text, rows[i].expected);
    scoped_text char *deep = memset(memory_zeroed(MIB), '(', MIB - 1);
    assert_int_equal(marker_evaluate(deep, target.markers, ""), -1);
    target_clear(&target);
}

static void requirements_are_taken_apart(void **state) {
    struct requirements list = {0};
    struct error err;
    const char *text = " Scikit_.Learn [ A_b , c ] ( >=1, <2 ) ; os_name == 'a;b'";
    const struct requirement *found = must(requirements_add(&list, text, strlen(text), &err));
    assert_string_equal(found->name, "scikit-learn");
    assert_true(found->extras.count == 2 && text_list_has(&found->extras, "a-b") && !found->has_url);
    assert_string_equal(found->specifier, ">=1, <2");
    assert_string_equal(found->marker, " os_name == 'a;b'");
    text = "a@file:///b;c";
    found = must(requirements_add(&list, text, strlen(text), &err));
    assert_true(found->has_url && !found->marker);
    static const char *const bad[] = {"", "-e", "a-", "a b", "a[", "a[b,]", "a(>1", "a>1)", "a,", "a\n", "é", "a/b"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        if (requirements_add(&list, bad[i], strlen(bad[i]), &err))
            fail_msg("%s is read as a requirement", bad[i]);
    assert_null(requirements_add(&list, "a\0b", 3, &err));
    assert_int_equal(list.count, 2);
    requirements_clear(&list);
}

static void metadata_ends_at_its_first_empty_line(void **state) {
    struct metadata metadata;
    struct error err;
    const char *text = "name: My.App\r\nLicense: long\r\n        \r\n  Requires-Dist: folded\r\nVersion: 1.0 \r\n"
                       "Provides-Extra: A_B\r\nRequires-Dist: first\r\n >=2\r\n\r\nRequires-Dist: prose\r\n";
    assert_int_equal(metadata_parse(&metadata, text, &err), 0);
    assert_string_equal(metadata.name, "my-app");
    assert_string_equal(metadata.version, "1.0");
    assert_true(text_list_has(&metadata.extras, "a-b") && !metadata.requires_python);
    assert_int_equal(metadata.requires.count, 1);
    assert_string_equal(metadata.requires.items[0].specifier, ">=2");
    metadata_clear(&metadata);
    static const char *const bad[] = {"", "Name: a\n", "Name: a\nVersion: 1\nRequires-Dist: b c\n"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_int_equal(metadata_parse(&metadata, bad[i], &err), -1);
        metadata_clear(&metadata);
    }
}

static const char *or_dash(const char *text) {
    return text ? text : "-";
}

static void describe_link(void *out, const struct page_link *link) {
    buffer_printf(out, "%s|%s|%s|%s|%s|%s|%d\n", link->url, link->filename, link->hash, or_dash(link->requires_python),
                  or_dash(link->metadata_hash), or_dash(link->base), link->yanked);
}

static void a_page_gives_its_links(void **state) {
    scoped_buffer struct buffer found = {0};
    page_read("<!DOCTYPE html><!-- <a href=no> --> 1 < 2 <abbr href=no><a name=no>"
              "<A\nHREF = 'x/a%2B1.whl?k=/&amp;v#sha256=00' data-requires-python=\"&gt;=3,&#60;4,>2\">other</a>"
              "<base href=/b/><a data-yanked href=b.whl data-dist-info-metadata=true>"
              "<a href=\"c.whl\" data-core-metadata='false' data-dist-info-metadata=true /><a href='cut",
              describe_link, &found);
    assert_string_equal(found.data, "x/a%2B1.whl?k=/&v|a+1.whl|sha256=00|>=3,<4,>2|-|-|0\n"
                                    "b.whl|b.whl||-|true|/b/|1\n"
                                    "c.whl|c.whl||-|-|/b/|0\n");
}

static bool offer(struct wheels *wheels, const struct target *target, const char *filename) {
    return wheels_offer(wheels, "my-app", target, &(struct page_link){.filename = filename});
}

static void the_best_wheel_that_suits_is_kept(void **state) {
    static const char *const unsuited[] = {"my_app-1-cp313-abi3-linux_x86_64.whl",
                                           "my_app-1-cp311-cp311-linux_x86_64.whl",
                                           "my_app-1-cp312-cp312-manylinux_2_34_x86_64.whl",
                                           "my_app-1-cp312-cp312-manylinux2014_aarch64.whl",
                                           "my_app-1-cp312-cp312-musllinux_1_2_x86_64.whl",
                                           "my_app-1-py2-none-any.whl",
                                           "my_apps-1-py3-none-any.whl",
                                           "my_app-x-py3-none-any.whl",
                                           "my_app-1-b-py3-none-any.whl",
                                           "my_app-1-py3-none-any.x/y.whl",
                                           "my_app-1.tar.gz"};
    static const char *const improving[] = {"My.App-1-py2.py3-none-any.whl",
                                            "my_app-1-2-py3-none-any.whl",
                                            "my_app-1-10b-py3-none-any.whl",
                                            "my_app-1.0-cp38-abi3-manylinux1_x86_64.whl",
                                            "my_app-1-cp312-cp312-manylinux2014_x86_64.whl",
                                            "my_app-1-cp312-cp312-win32.manylinux_2_28_x86_64.whl"};
    struct target target;
    struct wheels wheels = {0};
    assert_int_equal(python_target(&target, "{}"), 0);
    for (size_t i = 0; i < COUNT_OF(unsuited); i++)
        if (offer(&wheels, &target, unsuited[i]))
            fail_msg("%s suits", unsuited[i]);
    assert_true(wheels.has_others);
    for (size_t i = 0; i < COUNT_OF(improving); i++)
        if (!offer(&wheels, &target, improving[i]) || offer(&wheels, &target, improving[i ? i - 1 : 0]))
            fail_msg("%s is no better than the one before", improving[i]);
    target_clear(&target);

    assert_int_equal(python_target(&target, "{\"libc\": \"musl\", \"libc_version\": [1, 2], \"abi\": \"cp312t\"}"), 0);
    assert_false(offer(&wheels, &target, "my_app-2-cp38-abi3-musllinux_1_1_x86_64.whl"));
    assert_false(offer(&wheels, &target, "my_app-2-cp312-cp312t-manylinux1_x86_64.whl"));
    assert_true(offer(&wheels, &target, "my_app-2-cp312-cp312t-musllinux_1_1_x86_64.whl"));
    assert_int_equal(wheels.count, 2);
    wheel_examine(wheels.items[0], "my-app", &target, "Name: my-app\nVersion: 2.0\n");
    wheel_examine(wheels.items[1], "my-app", &target, "Name: my-app\nVersion: 2.0\n");
    assert_true(!wheels.items[0]->defect && wheels.items[1]->defect);
    wheels_clear(&wheels);
    target_clear(&target);
    assert_int_equal(python_target(&target, "{\"version\": [3, 1000000000, 0]}"), -1);
    assert_int_equal(python_target(&target, "{\"machine\": \"../x\"}"), -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(versions_are_ordered_however_they_are_spelt),
        cmocka_unit_test(specifiers_take_and_leave_the_right_versions),
        cmocka_unit_test(markers_are_true_false_or_malformed),
        cmocka_unit_test(requirements_are_taken_apart),
        cmocka_unit_test(metadata_ends_at_its_first_empty_line),
        cmocka_unit_test(a_page_gives_its_links),
        cmocka_unit_test(the_best_wheel_that_suits_is_kept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
