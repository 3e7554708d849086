/* The store's formats: uris, and what AWS reads and answers. */
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/memory.h"
#include "tests/unit/check.h"
#include "worker/offload/ini.h"
#include "worker/store/credential_source.h"
#include "worker/store/s3.h"
#include "worker/store/xml.h"

/* The request, keys and signatures are the worked examples of Amazon's S3 reference. */
static struct sigv4_request example(void) {
    static char key_id[] = "AKIAIOSFODNN7EXAMPLE", secret[] = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY";
    static const struct aws_credentials credentials = {key_id, secret, NULL};
    return (struct sigv4_request){
        &credentials, "us-east-1", 1369353600000, "GET", "https://examplebucket.s3.amazonaws.com", .path = "/test.txt"};
}

/* The URL, and then each header on a line. */
static char *signed_form(const struct sigv4_request *request) {
    struct curl_slist *headers = NULL;
    scoped_text char *url = sigv4_sign(request, &headers);
    struct buffer text = {0};
    buffer_printf(&text, "%s\n", url);
    for (const struct curl_slist *header = headers; header; header = header->next)
        buffer_printf(&text, "%s\n", header->data);
    curl_slist_free_all(headers);
    return text.data;
}

/* Takes text. */
static void assert_holds(char *text, const char *part) {
    scoped_text char *taken = text;
    if (!strstr(taken, part))
        fail_msg("%s lacks %s", taken, part);
}

static void signatures_are_those_of_the_reference(void **state) {
    struct sigv4_request request = example();
    assert_holds(sigv4_presign(&request, 86400), "=aeeed9bbccd4d02ee5c0109b86d86835f995330da4c265957d157751f604d404");
    request.headers = (const char *const[]){"range", "bytes=0-9", "if-match", NULL, NULL};
    assert_holds(signed_form(&request), "=f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41\n");
    request = example();
    request.path = "/";
    request.query = (const char *const[]){"prefix", "J", "max-keys", "2", NULL};
    assert_holds(signed_form(&request), "=34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7\n");
}

static void a_session_token_is_sent_and_signed(void **state) {
    char token[] = "a+b/c=";
    struct sigv4_request request = example();
    struct aws_credentials temporary = *request.credentials;
    temporary.token = token;
    request.credentials = &temporary;
    assert_holds(signed_form(&request), "\nx-amz-security-token: a+b/c=\n");
    assert_holds(signed_form(&request), ";x-amz-security-token, Signature=");
    assert_holds(sigv4_presign(&request, 1), "&X-Amz-Security-Token=a%2Bb%2Fc%3D&");
}

static void a_bucket_has_the_right_address(void **state) {
    static const char *const rows[][4] = {
        {NULL, "eu-west-1", "b-1", "https://b-1.s3.eu-west-1.amazonaws.com/"},
        {NULL, "cn-north-1", "b.1", "https://s3.cn-north-1.amazonaws.com.cn/b.1/"},
        {"http://127.0.0.1:9000/base//", "auto", "b", "http://127.0.0.1:9000/base/b/"},
        {"127.0.0.1:9000", "auto", "b", "refused"},
        {"http://user:password@127.0.0.1", "auto", "b", "refused"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        struct aws_address address;
        bool valid = aws_address_of(&address, rows[i][0], rows[i][1], rows[i][2], &(struct error){0}) == 0;
        scoped_text char *found = valid ? text_format("%s%s", address.origin, address.path) : text_copy("refused");
        assert_string_equal(found, rows[i][3]);
        aws_address_clear(&address);
    }
}

/* Takes found. */
static void assert_found(char *found, const char *expected) {
    scoped_text char *taken = found;
    assert_string_equal(taken ? taken : "(none)", expected);
}

/* These functions only compute a URL. Nothing here connects to one. */
static void credentials_come_over_plain_http_only_from_a_containers_own_agent(void **state) {
    static const char *const allowed[] = {
        "http://127.0.0.1:8080/a?b", "http://127.9.9.9",         "http://LOCALHOST:1/",      "http://[::1]:1/",
        "http://169.254.170.2/v2",   "http://169.254.170.23/v1", "http://[fd00:ec2::23]/v1", "https://keys.example/a"};
    static const char *const refused[] = {"http://169.254.169.254/latest",
                                          "http://[fd00:ec2::254]/",
                                          "http://169.254.170.20/",
                                          "http://10.0.0.1/",
                                          "http://127.0.0.1.example/",
                                          "http://localhost.example/",
                                          "http://127.0.0.1@keys.example/",
                                          "http://keys.example/127.0.0.1",
                                          "file:///etc/hosts",
                                          "127.0.0.1"};
    struct error err;
    for (size_t i = 0; i < COUNT_OF(allowed); i++)
        assert_found(credential_container_url(NULL, allowed[i], &err), allowed[i]);
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_found(credential_container_url(NULL, refused[i], &err), "(none)");
    assert_non_null(strstr(err.message, "AWS_CONTAINER_CREDENTIALS_FULL_URI"));
    assert_found(credential_container_url("/v2/a", allowed[0], &err), "http://169.254.170.2/v2/a");
    assert_found(credential_container_url("@keys.example/", NULL, &err), "(none)");
    assert_found(credential_container_url(".example/", allowed[0], &err), "(none)");
    assert_found(credential_sts_url("eu-west-1"), "https://sts.eu-west-1.amazonaws.com/");
    assert_found(credential_sts_url("cn-north-1"), "https://sts.cn-north-1.amazonaws.com.cn/");
}

static void a_content_range_is_read_strictly(void **state) {
    int64_t first, size;
    assert_true(s3_parse_range("bytes 5-9/5000000000", &first, &size) && first == 5 && size == 5000000000);
    static const char *const bad[] = {"",
                                      "bytes */10",
                                      "bytes 0-9/*",
                                      "bytes 5-4/10",
                                      "bytes 0-9/9",
                                      "bytes -1-9/10",
                                      "bytes 0-9/10x",
                                      "bytes 0-9/99999999999999999999"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(s3_parse_range(bad[i], &first, &size));
}

#define HASH "ab23456789012345678901234567890123456789012345678901234567890123"

static void only_the_stores_own_names_promise_their_bytes(void **state) {
    assert_true(store_key_is_own("ns/v1/ab/" HASH) && store_key_is_own("ns/v1/x/" HASH));
    static const char *const others[] = {"ns/v1/cd/" HASH, "ns/uploads/ab/" HASH, "ns/a/v1/ab/" HASH, "ns/v1/ab/ab",
                                         "ns"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_false(store_key_is_own(others[i]));
    assert_true(store_key_is_checkpoint("ns.checkpoints/v1/ab/" HASH));
    assert_false(store_key_is_checkpoint("ns/a.checkpoints/" HASH));
}

static void xml_gives_an_elements_text(void **state) {
    static const char *const rows[][2] = {
        {"<?xml version='1.0'?>\n<E xmlns='x'>\n<Code>a&amp;&#233;<![CDATA[<]]></Code><Code>b</Code></E>", "a&é<"},
        {"<E> <Code/></E>", ""},
        {"<E><!-- <Code>a</Code> --><Codes>b</Codes></E>", "(none)"},
        {"<E><Code>cut", "(none)"},
        {"Bad Gateway", "(none)"},
        {"<!DOCTYPE E [<!ENTITY e SYSTEM 'README.md'>]><E><Code>&e;</Code></E>", ""},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        scoped_buffer struct buffer xml = {0};
        buffer_printf(&xml, "%s", rows[i][0]);
        assert_found(xml_find(&xml, "Code"), rows[i][1]);
    }
    assert_found(xml_find(&(struct buffer){0}, "Code"), "(none)");
}

static void ini_files_are_read_as_people_write_them(void **state) {
    static const char text[] =
        "\xEF\xBB\xBF[global]\r\nIndex_URL = old\r\n# cert = no\r\nindex-url: http://a:1/?b=c \r\n"
        "find-links =\n  one\n\n  ; not this\n\ttwo\nempty =\nbare\n"
        "[ profile work ]\n  s3 =\n    region = nested\n  region=here";
    scoped_fd int fd = memfd_create("ini", MFD_CLOEXEC);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    scoped_text char *path = text_format("/proc/self/fd/%d", fd);
    static const char *const rows[][3] = {
        {"global", "index-url", "http://a:1/?b=c"},
        {"global", "find-links", "one two"},
        {"global", "empty", ""},
        {"global", "bare", "(none)"},
        {"global", "cert", "(none)"},
        {"global", "region", "(none)"},
        {"profile work", "region", "here"},
        {"work", "region", "(none)"},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        assert_found(ini_get(path, rows[i][0], rows[i][1]), rows[i][2]);
    assert_found(ini_get("/", "global", "empty"), "(none)");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(signatures_are_those_of_the_reference),
        cmocka_unit_test(a_session_token_is_sent_and_signed),
        cmocka_unit_test(a_bucket_has_the_right_address),
        cmocka_unit_test(xml_gives_an_elements_text),
        cmocka_unit_test(credentials_come_over_plain_http_only_from_a_containers_own_agent),
        cmocka_unit_test(a_content_range_is_read_strictly),
        cmocka_unit_test(only_the_stores_own_names_promise_their_bytes),
        cmocka_unit_test(ini_files_are_read_as_people_write_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
