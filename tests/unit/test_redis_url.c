/* The forms of --redis, and the errors for bad ones. */
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/net/redis/url.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"

/* The parts that it has, as "name=value ...", or "!" and the error. */
static char *summary(const char *text) {
    __attribute__((cleanup(redis_url_clear))) struct redis_url url;
    struct error err;
    if (redis_url_parse(&url, text, &err) < 0) {
        assert_int_equal(err.kind, ERROR_INVALID);
        return text_format("!%s", err.message);
    }
    const char *parts[][2] = {{"host", url.path ? NULL : url.addresses[0].host},
                              {"port", url.path ? NULL : url.addresses[0].port},
                              {"path", url.path},
                              {"user", url.user},
                              {"password", url.password},
                              {"db", url.db},
                              {"ca", url.ca_file},
                              {"cert", url.cert_file},
                              {"key", url.key_file},
                              {"name", url.primary_name},
                              {"sentinel_user", url.sentinel_user},
                              {"sentinel_password", url.sentinel_password}};
    struct buffer out = {0};
    buffer_printf(&out, "%s", url.tls ? "tls" : "plain");
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (parts[i][1])
            buffer_printf(&out, " %s=%s", parts[i][0], parts[i][1]);
    for (size_t i = 1; i < url.address_count; i++)
        buffer_printf(&out, " and=%s/%s", url.addresses[i].host, url.addresses[i].port);
    return out.data;
}

static void good_urls_give_their_parts(void **state) {
    static const char *const cases[][2] = {
        {"redis://cache", "plain host=cache port=6379"},
        {"REDIS://cache:7000/", "plain host=cache port=7000"},
        {"redis://10.0.0.1/3", "plain host=10.0.0.1 port=6379 db=3"},
        {"redis://cache?db=4", "plain host=cache port=6379 db=4"},
        {"redis://[::1]:7000", "plain host=::1 port=7000"},
        {"redis://[fe80::1%25eth0]", "plain host=fe80::1%eth0 port=6379"},
        {"redis://:pw@cache", "plain host=cache port=6379 password=pw"},
        {"redis://:a:b+c@cache", "plain host=cache port=6379 password=a:b+c"},
        {"redis://:a%0Ab@cache", "plain host=cache port=6379 password=a\nb"},
        {"redis://m%65:p%40%2F%23@cache", "plain host=cache port=6379 user=me password=p@/#"},
        {"rediss://cache?ssl_ca_certs=/a%20b&ssl_certfile=c&ssl_keyfile=k",
         "tls host=cache port=6379 ca=/a b cert=c key=k"},
        {"redis://:a,b@one,[::1]:7000", "plain host=one port=6379 password=a,b and=::1/7000"},
        {"redis+sentinel://one,two:1/my%2Fname/2", "plain host=one port=26379 db=2 name=my/name and=two/1"},
        {"rediss+sentinel://one/n?sentinel_user=u&sentinel_password=p%26,@",
         "tls host=one port=26379 name=n sentinel_user=u sentinel_password=p&,@"},
        {"unix:///run/my redis.sock", "plain path=/run/my redis.sock"},
        {"redis+unix://me:pw@/run/r.sock?db=2", "plain path=/run/r.sock user=me password=pw db=2"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        scoped_text char *found = summary(cases[i][0]);
        assert_string_equal(found, cases[i][1]);
    }
}

static void bad_urls_name_their_fault_and_never_the_password(void **state) {
    static const char *const cases[][2] = {
        {"", "must begin with"},
        {"http://:hunter2@cache", "must begin with"},
        {"redis://", "names no host"},
        {"redis://:hunter2@/0", "names no host"},
        {"redis://:hunter2@:6379", ""},
        {"redis://:hunter2@cache:65536", "ort"},
        {"redis://:hunter2@cache:0", "ort"},
        {"redis://hunter2@cache", "no password"},
        {"redis://:hunter2@cache/one", "must be a number"},
        {"redis://:hunter2@cache/%01", "must be a number"},
        {"redis://cache?db=", "must be a number"},
        {"redis://cache?password=hunter2", "may hold only"},
        {"redis://me:1234#hunter2@cache", "%23"},
        {"redis://:hunter2%00x@cache", "NUL"},
        {"redis://cache?db=1%00x", "NUL"},
        {"redis://cache?ssl_ca_certs=ca", "need rediss://"},
        {"redis://:hunter2@one,,two", "names no host"},
        {"redis://a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q", "at most 16"},
        {"redis+sentinel://:hunter2@one", "/NAME"},
        {"redis+sentinel://one/name/x", "must be a number"},
        {"redis+sentinel://one/name?sentinel_user=hunter2", "no sentinel_password"},
        {"redis://one?sentinel_password=hunter2", "needs redis+sentinel://"},
        {"unix://run/r.sock", "must be absolute"},
        {"unix://:hunter2@/", "names no socket"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        scoped_text char *found = summary(cases[i][0]);
        if (*found != '!' || !strstr(found, cases[i][1]) || strstr(found, "hunter2"))
            fail_msg("%s gave %s", cases[i][0], found);
    }
}

static void any_escaped_password_comes_back(void **state) {
    struct dice dice = {9};
    for (int round = 0; round < 500; round++) {
        char password[17] = {0};
        scoped_buffer struct buffer text = {0};
        buffer_printf(&text, "redis://:");
        for (size_t i = 1 + dice_below(&dice, 16); i--;)
            password[i] = (char)(1 + dice_below(&dice, 255));
        for (const char *at = password; *at; at++)
            buffer_printf(&text, "%%%02X", (unsigned char)*at);
        buffer_printf(&text, "@cache");
        scoped_text char *found = summary(text.data);
        scoped_text char *wanted = text_format("plain host=cache port=6379 password=%s", password);
        assert_string_equal(found, wanted);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(good_urls_give_their_parts),
        cmocka_unit_test(bad_urls_name_their_fault_and_never_the_password),
        cmocka_unit_test(any_escaped_password_comes_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
