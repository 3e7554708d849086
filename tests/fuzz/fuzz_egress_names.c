/* Any bytes, as each thing from which the proxy takes a name: a host or a pattern, a TLS hello, and the upstreams. */
#include <arpa/inet.h>
#include <assert.h>
#include <string.h>

#include "worker/egress/client_hello.h"
#include "worker/egress/upstreams.h"

/* The normal form reads back as itself, covers itself, and is no address to a resolver unless it is one to us. */
static void check_host(const struct host *host) {
    char text[HOST_TEXT_SIZE];
    struct host again;
    host_format(text, host);
    assert(host_parse_pattern(&again, text, strlen(text)) && strcmp(again.name, host->name) == 0);
    assert(again.port == host->port && again.is_address == host->is_address);
    assert(hosts_name(&(struct text_list){(char *[]){text}, 1}, host));
    assert(host->is_address || !inet_aton(host->name, &(struct in_addr){0}));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *bytes = (const char *)data;
    struct host host;
    if (host_parse_pattern(&host, bytes, size))
        check_host(&host);
    if (client_hello_read(bytes, size, &host) == CLIENT_HELLO_READ) {
        if (*host.name)
            check_host(&host);
        assert(client_hello_may_begin(*bytes) && client_hello_read(bytes, size / 2, &host) != CLIENT_HELLO_INVALID);
    }
    struct upstreams upstreams;
    if (upstreams_parse(&upstreams, bytes, size, &(struct error){0}) == 0)
        for (size_t i = 0; i < upstreams.count; i++)
            check_host(&upstreams.items[i].host);
    upstreams_clear(&upstreams);
    return 0;
}
