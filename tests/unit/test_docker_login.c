/* Which saved login goes to which registry, and what is said of one that cannot be used. */
#include "tests/unit/check.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/value.h"
#include "worker/sandbox/docker/login.h"

#define DEFAULT_REGISTRY "https://index.hub.test/v1/"
#define LOGIN(user) "{'username':'" user "','password':'p'}"

/* Takes JSON with single quotes. Returns what the engine would read, or NULL. */
static json_t *login_for(const char *quoted, const char *image, struct error *why) {
    scoped_text char *config = text_copy(quoted);
    for (char *at = config; (at = strchr(at, '\''));)
        *at = '"';
    *why = (struct error){0};
    scoped_text char *header = docker_login_header(config, strlen(config), image, DEFAULT_REGISTRY, why);
    if (!header)
        return NULL;
    char *encoded = strchr(header, ' ') + 1;
    assert_null(strpbrk(encoded, "+/"));
    for (char *at = encoded; (at = strpbrk(at, "-_"));)
        *at = *at == '-' ? '+' : '/';
    scoped_buffer struct buffer text = {0};
    assert_true(base64_decode(&text, encoded, strlen(encoded)));
    return json_loads(text.data, 0, NULL);
}

static void a_login_goes_only_to_its_own_registry(void **state) {
    static const struct {
        const char *key, *image;
        bool sent;
    } cases[] = {
        {"r.test", "r.test/a", true},
        {"https://r.test", "r.test/a/b:1", true},
        {"http://r.test:5000/v2/", "r.test:5000/a", true},
        {"r.test/team", "r.test/team/a", true},
        {"localhost", "localhost/a", true},
        {DEFAULT_REGISTRY, "python:3.12", true},
        {DEFAULT_REGISTRY, "team/a", true},
        {DEFAULT_REGISTRY, "hub.test/team/a", true},
        {DEFAULT_REGISTRY, "index.hub.test/team/a", true},
        {"hub.test", "team/a", true},
        {DEFAULT_REGISTRY, "r.test/a", false},
        {DEFAULT_REGISTRY, "other.hub.test/a", false},
        {"r.test", "r.test:5000/a", false},
        {"r.test", "sub.r.test/a", false},
        {"r.test", "r.test.other/a", false},
        {"r.test", "r.test", false},
        {"https://other.test/r.test", "r.test/a", false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error why;
        scoped_text char *config = text_format("{'auths':{'%s':" LOGIN("u") "}}", cases[i].key);
        scoped_json json_t *login = login_for(config, cases[i].image, &why);
        assert_int_equal(login != NULL, cases[i].sent);
        assert_int_equal(why.kind, 0);
    }
}

static void each_form_of_entry_is_read(void **state) {
    static const char *const cases[][3] = {
        {"'r.test':{'auth':'dTpwOj8/Pz8+Pj4='}", "password", "p:???\?>>>"},
        {"'r.test':{'auth':'dTpw','username':'other'}", "username", "u"},
        {"'r.test':{'auth':'','username':'u','password':'p'}", "password", "p"},
        {"'r.test':{'identitytoken':'t'}", "identitytoken", "t"},
        {"'r.test':{'registrytoken':'t'}", "registrytoken", "t"},
        {"'https://r.test':" LOGIN("loose") ",'r.test':" LOGIN("exact"), "username", "exact"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error why;
        scoped_text char *config = text_format("{'auths':{%s}}", cases[i][0]);
        scoped_json json_t *login = login_for(config, "r.test/a", &why);
        assert_true(value_has_text(login, cases[i][1], cases[i][2]));
    }
}

static void only_a_login_that_cannot_be_used_is_an_error(void **state) {
    static const char *const cases[][2] = {
        {"", NULL},
        {"{'credsStore':'desktop','credHelpers':{'other.test':'cloud'}}", NULL},
        {"{'credsStore':'desktop','auths':{'r.test':{}}}", "credential helper"},
        {"{'credHelpers':{'r.test':'cloud'}}", "credential helper"},
        {"{'auths':{'r.test':{}}}", "no password or token"},
        {"{'auths':{'r.test':{'auth':'hush'}}}", "USER:PASSWORD"},
        {"{'auths':hush", "not JSON"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error why;
        assert_null(login_for(cases[i][0], "r.test/a", &why));
        assert_true(cases[i][1] ? strstr(why.message, cases[i][1]) != NULL : !why.kind);
        assert_null(strstr(why.message, "hush"));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_login_goes_only_to_its_own_registry),
        cmocka_unit_test(each_form_of_entry_is_read),
        cmocka_unit_test(only_a_login_that_cannot_be_used_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
