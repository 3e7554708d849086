/* Any text, as --redis. What is accepted names a socket or hosts, and never both. */
#include <assert.h>
#include <stdint.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/net/redis/url.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_text char *text = memory_copy(data, size);
    struct redis_url url;
    struct error err = {0};
    if (redis_url_parse(&url, text, &err) == 0) {
        assert(!url.path || (*url.path == '/' && !*url.addresses[0].host && !url.tls));
        for (size_t i = 0; !url.path && i < url.address_count; i++) {
            long port = strtol(url.addresses[i].port, NULL, 10);
            assert(*url.addresses[i].host && port >= 1 && port <= 65535);
        }
        assert(!url.db || (*url.db && !url.db[strspn(url.db, "0123456789")]));
        assert(!url.user || url.password);
        assert(url.address_count >= 1 && url.address_count <= REDIS_URL_MAX_HOSTS);
        assert(url.primary_name ? *url.primary_name && !url.path : !url.sentinel_password);
    } else {
        assert(err.kind == ERROR_INVALID && *err.message);
    }
    redis_url_clear(&url);
    return 0;
}
