/* Engines' addresses, dropped limits and the framing of an exec's stream. */
#include "tests/unit/check.h"

#include <string.h>

#include "common/base/backend_table.h"
#include "common/base/memory.h"
#include "worker/sandbox/backend.h"
#include "worker/sandbox/docker/wire.h"

#define UPGRADE "HTTP/1.1 101 UPGRADED\r\n\r\n"

static void an_address_is_read_as_docker_reads_it(void **state) {
    static const struct {
        const char *host, *tls, *remote, *url; /* A NULL url means a refusal. */
    } cases[] = {
        {NULL, NULL, NULL, "http://docker"},
        {"unix:///a b/sock", "1", NULL, "http://docker"},
        {"tcp://engine", NULL, NULL, "http://engine:2375"},
        {"tcp://[::1]", "", NULL, "http://[::1]:2375"},
        {"tcp://engine:1/", NULL, NULL, "http://engine:1"},
        {NULL, NULL, "http://other:2", "http://other:2"},
        {NULL, "1", "http://other:2", NULL},
        {NULL, NULL, "unix:///sock", NULL},
        {"tcp://engine", "1", NULL, NULL}, /* It has no certificates. */
        {"ssh://engine", NULL, NULL, NULL},
        {"tcp://engine/path", NULL, NULL, NULL},
        {"tcp://a\r\nb", NULL, NULL, NULL},
        {"unix://", NULL, NULL, NULL},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct docker_endpoint endpoint;
        struct error err;
        struct docker_variables variables = {.host = cases[i].host, .tls = cases[i].tls, .cert_path = "/dev/null"};
        assert_int_equal(docker_endpoint_read(&endpoint, &variables, cases[i].remote, &err), cases[i].url ? 0 : -1);
        if (cases[i].url)
            assert_string_equal(endpoint.url, cases[i].url);
        else
            assert_non_null(strstr(err.message, "DOCKER_"));
        docker_endpoint_free(&endpoint);
    }
}

static void a_dropped_limit_is_named(void **state) {
    scoped_json json_t *container =
        value_pack("{s{sisisisn}}", "HostConfig", "Memory", 1, "MemorySwap", -1, "CpuQuota", 0, "PidsLimit");
    struct text_list dropped = {0};
    docker_dropped_limits(container, &dropped);
    assert_int_equal(dropped.count, 3);
    assert_true(text_list_has(&dropped, "cpus") && text_list_has(&dropped, "max_processes") &&
                text_list_has(&dropped, "swap"));
    text_list_free(&dropped);
}

static void check_stream(const char *bytes, size_t len, bool readable, size_t guest_len, const char *error_text) {
    struct docker_output output = {0};
    scoped_buffer struct buffer out = {0};
    assert_int_equal(docker_output_read(&output, bytes, len, &out), readable);
    assert_int_equal(out.len, guest_len);
    assert_string_equal(output.error_text.len ? output.error_text.data : "", error_text);
    docker_output_free(&output);
}

static void only_the_guests_bytes_pass(void **state) {
    static const char greeting[] = UPGRADE "\1\0\0\0\0\0\0\2\0a\2\0\0\0\0\0\0\2no\1\0\0\0\0\0\0\1b",
                      failure[] = UPGRADE "\1\0\0\0\0\0\0\6failed", refusal[] = "HTTP/1.1 409 Conflict\r\n\r\n",
                      unframed[] = UPGRADE "plain text";
    check_stream(greeting, sizeof greeting - 1, true, 3, "no");
    check_stream(failure, sizeof failure - 1, true, 0, "failed");
    check_stream(refusal, sizeof refusal - 1, false, 0, "HTTP/1.1 409 Conflict");
    check_stream(unframed, sizeof unframed - 1, false, 0, "");
}

static void only_an_engine_with_the_hosts_kernel_and_no_selinux_gets_the_mounts(void **state) {
    static const struct {
        const char *chosen, *usual, *security_option;
        bool may_mount;
    } cases[] = {
        {NULL, "runc", "name=apparmor", true}, {"crun", "runsc", NULL, true},         {NULL, "runsc", NULL, false},
        {"kata", "runc", NULL, false},         {NULL, "runc", "name=selinux", false}, {NULL, NULL, NULL, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        scoped_json json_t *info =
            value_pack("{ss*s[s*]}", "DefaultRuntime", cases[i].usual, "SecurityOptions", cases[i].security_option);
        struct settings settings = {.docker_runtime = (char *)cases[i].chosen};
        assert_int_equal(docker_may_mount(&settings, info), cases[i].may_mount);
    }
}

static void a_path_as_the_image_is_refused_with_each_backend_that_takes_one(void **state) {
    struct error err;
    assert_int_equal(backend_refuse_image_path("python:3.12-slim", &err), 0);
    assert_int_equal(backend_refuse_image_path("/srv/root", &err), -1);
    assert_int_equal(err.kind, ERROR_INVALID);
    scoped_text char *names = text_copy(BACKEND_NAMES_WITH_BARS);
    for (char *rest = names, *name; (name = strsep(&rest, "|"));)
        assert_int_equal(strstr(err.message, name) != NULL, backend_table_row(name)->images == IMAGE_DIRECTORY);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_address_is_read_as_docker_reads_it),
        cmocka_unit_test(only_an_engine_with_the_hosts_kernel_and_no_selinux_gets_the_mounts),
        cmocka_unit_test(a_path_as_the_image_is_refused_with_each_backend_that_takes_one),
        cmocka_unit_test(a_dropped_limit_is_named),
        cmocka_unit_test(only_the_guests_bytes_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
