/* The rules of the proxy for `hosts`, as pure functions. Nothing here opens a socket. */
#include <openssl/ssl.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "tests/unit/check.h"
#include "worker/egress/addresses.h"
#include "worker/egress/client_hello.h"
#include "worker/egress/relay.h"

#define EACH(item, ...) for (const char *const *item = (const char *const[]){__VA_ARGS__, NULL}; *(item); (item)++)

static struct text_list list_of(const char *words) {
    struct text_list list = {0};
    for (size_t len; (len = strcspn(words += strspn(words, " "), " ")); words += len)
        text_list_add(&list, words, len);
    return list;
}

static bool covers(const char *patterns, const char *text) {
    struct text_list list = list_of(patterns);
    struct host wanted;
    assert_true(host_parse_pattern(&wanted, text, strlen(text)));
    bool covered = hosts_cover(&list, &wanted);
    text_list_free(&list);
    return covered;
}

static void a_host_has_one_normal_form(void **state) {
    static const char *const pairs[][2] = {
        {"A.Example.TEST.:443", "a.example.test:443"}, {"xn--bcher-kva.test", "xn--bcher-kva.test"},
        {"[2001:DB8:0:0::7]:80", "[2001:db8::7]:80"},  {"[::ffff:7f00:1]", "[::ffff:127.0.0.1]"},
        {"203.0.113.7:65535", "203.0.113.7:65535"},    {"1.2.3.4.test", "1.2.3.4.test"},
    };
    struct host host;
    char text[HOST_TEXT_SIZE];
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        assert_true(host_parse(&host, pairs[i][0], strlen(pairs[i][0])));
        host_format(text, &host);
        assert_string_equal(text, pairs[i][1]);
    }
    EACH(bad, "", ".", "a..test", ".a.test", "a.test..", "a.test:", "a.test:0", "a.test:080", "a.test:65536",
         "a.test:+80", "a.test:80:80", ":80", "a b", "a/b", "u@a.test", "a%2etest", "b\303\274cher.test", "127.1",
         "2130706433", "0x7f000001", "0X7F.1", "0177.0.0.1", "127.0.0.01", "127.0.0.1.", "1.2.3.4.5", "a.0x", "::1",
         "[::1", "[::1]x", "[]", "[", "[fe80::1%eth0]", "[127.0.0.1]", "a.*.test", "*a.test", "**", "*.*", "*.0.0.1")
    if (host_parse_pattern(&host, *bad, strlen(*bad)))
        fail_msg("%s was accepted", *bad);
    assert_false(host_parse(&host, "a.test\0.b.test", 14));
    assert_false(host_parse(&host, "*.test", 6));
    scoped_text char *longest = text_format("%063d.%063d.%063d.a%060d", 0, 0, 0, 0),
                     *more = text_format("%sa", longest);
    scoped_text char *long_label = text_format("%064d.test", 0);
    assert_true(host_parse(&host, longest, HOST_NAME_MAX_BYTES));
    assert_false(host_parse(&host, more, strlen(more)) || host_parse(&host, long_label, strlen(long_label)));
}

static void a_pattern_covers_whole_labels_and_its_own_ports(void **state) {
    EACH(inside, "a.test", "A.TEST.:80", "a.test:443", "x.b.test:8080", "x.y.b.test:8080", "*.b.test:8080",
         "*.x.b.test:8080", "c.test", "203.0.113.7:22")
    assert_true(covers("a.test *.b.test:8080 c.test:80 c.test:443 203.0.113.7:22", *inside));
    EACH(outside, "a.test:8080", "x.a.test", "xa.test", "a.test.x", "b.test:8080", "xb.test:8080", "x.b.test",
         "*.test:8080", "*:8080", "c.test", "*.a.test", "203.0.113.7", "[::ffff:203.0.113.7]:22")
    assert_false(covers("a.test *.b.test:8080 c.test:443 203.0.113.7:22", *outside));
    assert_true(covers("*", "*") && covers("*", "*.test") && covers("*", "a:80") && covers("*", "[2001:db8::7]"));
    assert_false(covers("*", "a.test:22") || covers("", "a.test"));
}

static struct address address_of(const char *text, int port) {
    struct address address;
    assert_int_equal(address_parse(&address, text, port, &(struct error){0}), 0);
    return address;
}

static bool is_permitted(const char *allowed, const char *text, int port) {
    struct text_list list = list_of(allowed);
    struct address address = address_of(text, port);
    bool permitted = address_is_permitted(&address, &list);
    text_list_free(&list);
    return permitted;
}

static void only_a_public_or_a_listed_address_is_permitted(void **state) {
    EACH(inner, "0.0.0.0", "0.255.255.255", "10.0.0.0", "10.255.255.255", "100.64.0.0", "100.100.100.200",
         "100.127.255.255", "127.0.0.1", "127.255.255.255", "168.63.129.16", "169.254.0.0", "169.254.169.254",
         "172.16.0.0", "172.31.255.255", "192.0.0.192", "192.168.0.0", "192.168.255.255", "198.18.0.0",
         "198.19.255.255", "224.0.0.1", "240.0.0.0", "255.255.255.255", "::", "::1", "::127.0.0.1", "::ffff:127.0.0.1",
         "::ffff:169.254.169.254", "::ffff:203.0.113.7", "64:ff9b::10.0.0.1", "64:ff9b::169.254.169.254",
         "64:ff9b:1::1", "100::1", "2001::1", "2001:1ff::1", "2002:7f00:1::", "4000::", "fc00::", "fd00:ec2::254",
         "fe80::1", "fec0::1", "ff02::1")
    if (is_permitted("* *:80", *inner, 80))
        fail_msg("%s is permitted", *inner);
    EACH(outer, "1.0.0.0", "9.255.255.255", "11.0.0.0", "100.63.255.255", "100.128.0.0", "126.255.255.255", "128.0.0.0",
         "168.63.129.17", "169.253.255.255", "169.255.0.0", "172.15.255.255", "172.32.0.0", "192.0.1.0",
         "192.167.255.255", "192.169.0.0", "198.17.255.255", "198.20.0.0", "223.255.255.255",
         "2000::", "2001:200::", "2003::", "3fff::", "64:ff9b::203.0.113.7")
    if (!is_permitted("", *outer, 80))
        fail_msg("%s is not permitted", *outer);
    assert_true(is_permitted("10.1.2.3", "10.1.2.3", 443) && is_permitted("[FD00:0::1]:22", "fd00::1", 22));
    assert_false(is_permitted("10.1.2.3", "10.1.2.3", 22) || is_permitted("10.1.2.3", "10.1.2.4", 443));
    assert_false(is_permitted("10.1.2.3", "::ffff:10.1.2.3", 443) || is_permitted("localhost", "127.0.0.1", 80));
}

/* What OpenSSL sends first, in one record. */
static struct buffer hello_for(const char *name) {
    SSL_CTX *context = must(SSL_CTX_new(TLS_client_method()));
    SSL *client = must(SSL_new(context));
    BIO *out = must(BIO_new(BIO_s_mem()));
    SSL_set_bio(client, BIO_new(BIO_s_mem()), out);
    if (name)
        SSL_set_tlsext_host_name(client, name);
    SSL_connect(client);
    struct buffer hello = {0};
    buffer_commit(&hello, (size_t)BIO_read(out, buffer_reserve(&hello, 8192), 8192));
    SSL_free(client);
    SSL_CTX_free(context);
    return hello;
}

static void append_record(struct buffer *out, const char *bytes, size_t len) {
    buffer_append(out, (const char[]){22, 3, 1, (char)(len >> 8), (char)len}, 5);
    buffer_append(out, bytes, len);
}

static enum client_hello read_extensions(const char *extensions, size_t len, struct host *server) {
    scoped_buffer struct buffer message = {0}, record = {0};
    buffer_append(&message, (const char[38]){1, 0, 0, (char)(43 + len), 3, 3}, 38);
    buffer_append(&message, (const char[]){0, 0, 2, 0x13, 1, 1, 0, 0, (char)len}, 9);
    buffer_append(&message, extensions, len);
    append_record(&record, message.data, message.len);
    return client_hello_read(record.data, record.len, server);
}

static void a_hello_gives_its_one_server_name_however_it_is_cut(void **state) {
    scoped_buffer struct buffer hello = hello_for("A.test"), nameless = hello_for(NULL);
    struct host server;
    for (size_t cut = 1; cut < hello.len - 5; cut++) {
        scoped_buffer struct buffer split = {0};
        append_record(&split, hello.data + 5, cut);
        append_record(&split, hello.data + 5 + cut, hello.len - 5 - cut);
        assert_int_equal(client_hello_read(split.data, cut + 5, &server), CLIENT_HELLO_WANTS_MORE);
        assert_int_equal(client_hello_read(hello.data, cut, &server), CLIENT_HELLO_WANTS_MORE);
        assert_int_equal(client_hello_read(split.data, split.len, &server), CLIENT_HELLO_READ);
        assert_string_equal(server.name, "a.test");
    }
    assert_int_equal(client_hello_read(nameless.data, nameless.len, &server), CLIENT_HELLO_READ);
    assert_string_equal(server.name, "");

    assert_int_equal(read_extensions("\0\0\0\6\0\4\0\0\1a", 10, &server), CLIENT_HELLO_READ);
    assert_int_equal(read_extensions("\0\0\0\6\0\4\0\0\1a\0\0\0\6\0\4\0\0\1b", 20, &server), CLIENT_HELLO_INVALID);
    assert_int_equal(read_extensions("\0\0\0\12\0\10\0\0\1a\0\0\1b", 14, &server), CLIENT_HELLO_INVALID);
    assert_int_equal(read_extensions("\0\0\0\10\0\6\0\0\3a\0b", 12, &server), CLIENT_HELLO_INVALID);
    assert_int_equal(read_extensions("\0\0\0\7\0\4\0\0\1a", 10, &server), CLIENT_HELLO_INVALID);
    assert_int_equal(client_hello_read("\25\3\3\0\2\1\0", 7, &server), CLIENT_HELLO_INVALID);
    scoped_text char *endless = memory_zeroed(CLIENT_HELLO_MAX_BYTES);
    memcpy(endless, "\26\3\3\377\377", sizeof "\26\3\3\377\377");
    assert_int_equal(client_hello_read(endless, CLIENT_HELLO_MAX_BYTES, &server), CLIENT_HELLO_INVALID);
}

struct outcome {
    struct buffer client, server, refused;
};

static void to_client(void *arg, const char *bytes, size_t len) {
    buffer_append(&((struct outcome *)arg)->client, bytes, len);
}

static void to_server(void *arg, const char *bytes, size_t len) {
    buffer_append(&((struct outcome *)arg)->server, bytes, len);
}

static void on_refused(void *arg, const struct host *host, const char *reason) {
    buffer_printf(&((struct outcome *)arg)->refused, "%s:%d", host->name, host->port);
}

/* The client sends all at once, without waiting for the tunnel. */
static void assert_tunnel(const char *target, struct piece inside, const char *sent, const char *refused) {
    static const struct relay_hooks hooks = {to_client, to_server, on_refused};
    struct text_list hosts = list_of("a.test a.test:22 203.0.113.7");
    struct outcome outcome = {0};
    struct relay relay = {&(struct relay_rules){&hosts, &hosts, &(struct upstreams){0}}, &hooks, &outcome, .path = ""};
    scoped_buffer struct buffer input = {0};
    buffer_printf(&input, "CONNECT %s HTTP/1.1\r\n\r\n", target);
    buffer_append(&input, inside.data, inside.len);
    relay_from_client(&relay, input.data, input.len);
    assert_true(relay.stage == RELAY_CONNECTING && !outcome.client.len && !outcome.server.len);
    relay_connected(&relay);
    assert_non_null(text_after(outcome.client.data, "HTTP/1.1 200 "));
    assert_int_equal(outcome.server.len, sent == inside.data ? inside.len : strlen(sent));
    assert_memory_equal(outcome.server.len ? outcome.server.data : "", sent, outcome.server.len);
    assert_string_equal(outcome.refused.len ? outcome.refused.data : "", refused);
    buffer_free(&outcome.client);
    buffer_free(&outcome.server);
    buffer_free(&outcome.refused);
    relay_free(&relay);
    text_list_free(&hosts);
}

static struct piece text(const char *bytes) {
    return (struct piece){bytes, strlen(bytes)};
}

static void a_tunnel_passes_nothing_that_names_another_host(void **state) {
    scoped_buffer struct buffer own = hello_for("a.test"), other = hello_for("b.test"), none = hello_for(NULL);
    assert_tunnel("a.test:443", (struct piece){own.data, own.len}, own.data, "");
    assert_tunnel("a.test:443", (struct piece){other.data, other.len}, "", "b.test:443");
    assert_tunnel("a.test:22", (struct piece){other.data, other.len}, "", "b.test:22");
    assert_tunnel("a.test:443", (struct piece){none.data, none.len}, "", "a.test:443");
    assert_tunnel("203.0.113.7:443", (struct piece){none.data, none.len}, none.data, "");
    assert_tunnel("203.0.113.7:443", (struct piece){own.data, own.len}, "", "a.test:443");
    assert_tunnel("a.test:22", text("\25\3\3"), "", "a.test:22");
    assert_tunnel("a.test:22", text("SSH-2.0-x\r\n"), "SSH-2.0-x\r\n", "");
    assert_tunnel("a.test:443", text("SSH-2.0-x\r\n"), "", "");
    assert_tunnel("a.test:80", text("GET / HTTP/1.1\r\nHost: b.test\r\n\r\nGET /2 HTTP/1.1\r\nHost: b.test\r\n\r\n"),
                  "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n", "");
    assert_tunnel("a.test:80", text("GET / HTTP/1.1\r\nUpgrade: h2c\r\n\r\n"),
                  "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n", "");
    assert_tunnel("a.test:80", text("GET http://b.test/ HTTP/1.1\r\n\r\n"), "", "a.test:80");
    assert_tunnel("a.test:80", text("CONNECT b.test:80 HTTP/1.1\r\n\r\n"), "", "a.test:80");
}

/* In the JSON, ' stands for ". */
static int parse_upstreams(struct upstreams *all, const char *json, struct error *err) {
    scoped_text char *copy = text_copy(json);
    for (char *at = copy; (at = strchr(at, '\''));)
        *at = '"';
    return upstreams_parse(all, copy, strlen(copy), err);
}

static void upstreams_are_checked_and_no_error_quotes_a_secret(void **state) {
    static const char *const cases[][2] = {
        {"[]", "a map of names"},
        {"{'a':{'url':SECRET}}", "line 1"},
        {"{'A':{'url':'https://a.test'}}", "lower case"},
        {"{'a':'SECRET'}", "a: must be a map"},
        {"{'a':{'url':'https://a.test','header':{}}}", "optionally headers"},
        {"{'a':{'url':'http://a.test/SECRET'}}", "must be https"},
        {"{'a':{'url':'http://127.0.0.1.a.test'}}", "must be https"},
        {"{'a':{'url':'ftp://a.test'}}", "a: url: must be"},
        {"{'a':{'url':'https://me:SECRET@a.test'}}", "no user or password"},
        {"{'a':{'url':'https://a.test/?SECRET'}}", "no query"},
        {"{'a':{'url':'https://a.test','ca_file':'/absent'}}", "readable"},
        {"{'a':{'url':'https://a.test','headers':{'X':'SECRET\\r\\nY: z'}}}", "one line"},
        {"{'a':{'url':'https://a.test','headers':{'X: SECRET':'y'}}}", "not a header's name"},
        {"{'a':{'url':'https://a.test','headers':{'Content-Length':'1'}}}", "sets Content-Length itself"},
    };
    struct upstreams all;
    struct error err;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        if (parse_upstreams(&all, cases[i][0], &err) == 0 || !strstr(err.message, cases[i][1]))
            fail_msg("%s: %s", cases[i][0], err.message);
        assert_null(strstr(err.message, "SECRET"));
        upstreams_clear(&all);
    }
    assert_int_equal(parse_upstreams(&all, "{'a':{'url':'HTTPS://B.test:443/c/'},'d':{'url':'http://[::1]:81'}}", &err),
                     0);
    assert_string_equal(upstreams_find(&all, "a.internal")->origin, "https://b.test");
    assert_string_equal(upstreams_find(&all, "a.internal")->path, "/c");
    assert_string_equal(upstreams_find(&all, "d.internal")->authority, "[::1]:81");
    assert_null(upstreams_find(&all, "a"));
    upstreams_clear(&all);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_host_has_one_normal_form),
        cmocka_unit_test(a_pattern_covers_whole_labels_and_its_own_ports),
        cmocka_unit_test(only_a_public_or_a_listed_address_is_permitted),
        cmocka_unit_test(a_hello_gives_its_one_server_name_however_it_is_cut),
        cmocka_unit_test(a_tunnel_passes_nothing_that_names_another_host),
        cmocka_unit_test(upstreams_are_checked_and_no_error_quotes_a_secret),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
