/* Any bytes, as a connection to the proxy: the client's up to a form feed, and then the server's. Whole and a byte at a
 * time, the server must get at most one request, for the host that was checked, and the secret only if it is due. */
#include <assert.h>

#include "common/base/memory.h"
#include "worker/egress/relay.h"

#define SECRET "a-secret-that-no-input-holds"
#define UPSTREAMS "{\"up\": {\"url\": \"https://real.test/base\", \"headers\": {\"Authorization\": \"" SECRET "\"}}}"

struct sent {
    struct relay relay;
    struct buffer client, server;
    bool connected;
};

static void to_client(void *arg, const char *bytes, size_t len) {
    buffer_append(&((struct sent *)arg)->client, bytes, len);
}

static void to_server(void *arg, const char *bytes, size_t len) {
    struct sent *sent = arg;
    assert(sent->connected);
    buffer_append(&sent->server, bytes, len);
}

static void on_refused(void *arg, const struct host *host, const char *reason) {
    assert(host->port && http_is_field_value(reason));
}

static bool has_secret(const void *bytes, size_t len) {
    return len && memmem(bytes, len, SECRET, strlen(SECRET));
}

static void check_request(const struct sent *sent) {
    const struct destination *destination = &sent->relay.destination;
    struct piece input = {sent->server.data, sent->server.len}, body;
    struct http1 request = {.is_request = true};
    enum http1_event event = http1_read(&request, &input, &body, &(struct error){0});
    if (event == HTTP1_HEAD) { /* What the proxy adds can take a head past the reader's own limits. */
        int hosts = 0;
        FOR_HEADERS(&request.headers, name, value) {
            hosts += strcasecmp(name, "Host") == 0;
        }
        const char *host = headers_find(&request.headers, "Host");
        const char *checked = destination->upstream ? "real.test" : destination->host.name;
        assert(hosts == 1 && strncmp(host, checked, strlen(checked)) == 0 && *request.target == '/');
        assert(!destination->upstream || strncmp(request.target, "/base/", strlen("/base/")) == 0);
        assert(!destination->upstream || heads_path_stays_below(request.target));
        while ((event = http1_read(&request, &input, &body, &(struct error){0})) == HTTP1_BODY)
            continue;
        assert(event != HTTP1_INVALID && (!input.len || sent->relay.response.status == 101));
    }
    http1_free(&request);
}

static void run(struct sent *sent, struct piece client, struct piece server, size_t step) {
    static const struct relay_hooks hooks = {to_client, to_server, on_refused};
    static char *patterns[] = {"a.test", "*.b.test:8080", "[::1]:22", "up.internal"};
    static const struct text_list hosts = {patterns, COUNT_OF(patterns)};
    static struct upstreams upstreams;
    static const struct relay_rules rules = {&hosts, &hosts, &upstreams};
    if (!upstreams.count)
        upstreams_parse(&upstreams, UPSTREAMS, strlen(UPSTREAMS), &(struct error){0});
    struct relay *relay = &sent->relay;
    *sent = (struct sent){.relay = {.rules = &rules, .hooks = &hooks, .arg = sent}};
    for (size_t at = 0; at < client.len; at += step) {
        relay_from_client(relay, client.data + at, client.len - at < step ? client.len - at : step);
        if (relay->stage == RELAY_CONNECTING) {
            assert(relay->destination.host.port && hosts_cover(&hosts, &relay->destination.host));
            sent->connected = true;
            relay_connected(relay);
        }
    }
    for (size_t at = 0; sent->connected && at < server.len; at += step)
        relay_from_server(relay, server.data + at, server.len - at < step ? server.len - at : step);
    relay_server_ended(relay);
    if (relay->request.method && sent->server.len)
        check_request(sent);
    assert(!has_secret(sent->client.data, sent->client.len));
    assert(relay->destination.upstream || !has_secret(sent->server.data, sent->server.len));
    buffer_free(&sent->client);
    buffer_free(&sent->server);
    relay_free(relay);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (has_secret(data, size))
        return 0;
    const char *bytes = (const char *)data, *mark = size ? memchr(bytes, '\f', size) : NULL;
    struct piece client = {bytes, mark ? (size_t)(mark - bytes) : size};
    struct piece server = {mark ? mark + 1 : "", mark ? size - client.len - 1 : 0};
    struct sent whole, bytewise;
    run(&whole, client, server, size + 2);
    run(&bytewise, client, server, 1);
    assert(whole.connected == bytewise.connected && whole.relay.answered == bytewise.relay.answered);
    return 0;
}
