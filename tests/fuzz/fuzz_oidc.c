/* Any bytes, as a token endpoint's answer and as the options of a login. */
#include <assert.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/net/http/oidc.h"
#include "common/net/kafka/oidc.h"

#define NOW_MS 1700000000000

static void read_options(const char *text) {
    static const char *const login[] = {"method=oidc", "client.id=a", "client.secret=b",
                                        "token.endpoint.url=https://127.0.0.1/"};
    struct text_list options = {0};
    for (size_t i = 0; i < COUNT_OF(login); i++) {
        scoped_text char *option = text_format("sasl.oauthbearer.%s", login[i]);
        text_list_add(&options, option, strlen(option));
    }
    scoped_text char *option = text_format("sasl.oauthbearer.%s", text);
    text_list_add(&options, option, strlen(option));
    rd_kafka_conf_t *conf = rd_kafka_conf_new(); /* No client is made of it, so nothing is contacted. */
    (void)rd_kafka_conf_set(conf, "security.protocol", "SASL_SSL", NULL, 0);
    (void)rd_kafka_conf_set(conf, "sasl.mechanism", "OAUTHBEARER", NULL, 0);
    kafka_oidc_configure(conf, &options, &(struct error){0});
    rd_kafka_conf_destroy(conf);
    text_list_free(&options);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_buffer struct buffer bytes = {0};
    buffer_append(&bytes, data, size);
    struct oidc_token token = {0};
    struct error err;
    assert(oidc_read_answer(401, &bytes, NOW_MS, &token, &err) < 0);
    if (oidc_read_answer(200, &bytes, NOW_MS, &token, &err) == 0)
        assert(*token.value && !strpbrk(token.value, " \r\n\x01") && token.expires_ms > NOW_MS);
    free(token.value);
    read_options(bytes.data);
    return 0;
}
