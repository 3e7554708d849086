#include "worker/guest/channels/egress.h"

#include <errno.h>
#include <string.h>

#include "common/base/address.h"
#include "common/base/memory.h"
#include "common/wire/channel.h"

#define USUAL_PORT 31280 /* The same in every sandbox, so that it stays right in a file that a checkpoint keeps. */
#define BACKLOG 256

/* Both lists are NULL without `hosts`. */
static struct {
    json_t *reached, *refused;
    bool job_is_running;
} record;

static int listen_at(int port) {
    struct address address;
    address_parse(&address, "127.0.0.1", port, &(struct error){0});
    scoped_fd int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return fd >= 0 && bind(fd, &address.any, address.len) == 0 && listen(fd, BACKLOG) == 0 ? take_fd(&fd) : -1;
}

static bool names_host(const json_t *hosts, const char *name) {
    size_t index;
    const json_t *item;
    json_array_foreach (hosts, index, item) {
        const char *text = value_is_text(item) ? json_string_value(item) : "";
        if (strncmp(text, name, strlen(name)) == 0 && strchr(":", text[strlen(name)]))
            return true;
    }
    return false;
}

/* Loopback means the sandbox's own, unless `hosts` names it. */
static void set_exceptions(const json_t *hosts) {
    static const char *const own[][2] = {
        {"localhost", "localhost"}, {"127.0.0.1", "127.0.0.1"}, {"0.0.0.0", "0.0.0.0"}, {"[::1]", "::1"}};
    scoped_buffer struct buffer list = {0};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        if (!names_host(hosts, own[i][0]))
            buffer_printf(&list, "%s%s", list.len ? "," : "", own[i][1]);
    setenv("no_proxy", list.len ? list.data : "", true);
    setenv("NO_PROXY", list.len ? list.data : "", true);
}

/* pip ignores an index in plain HTTP, as an upstream is, unless it is told to trust it. */
static void trust_upstreams(const json_t *upstreams) {
    scoped_buffer struct buffer list = {0};
    size_t index;
    const json_t *item;
    if (getenv("PIP_TRUSTED_HOST"))
        buffer_printf(&list, "%s", getenv("PIP_TRUSTED_HOST"));
    json_array_foreach (upstreams, index, item)
        if (value_is_text(item))
            buffer_printf(&list, "%s%s", list.len ? " " : "", json_string_value(item));
    if (list.len)
        setenv("PIP_TRUSTED_HOST", list.data, true);
}

int egress_open(struct sandbox *sandbox, const json_t *hello) {
    static const char *const variables[] = {"http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"};
    const json_t *hosts = value_get(sandbox->options, "hosts");
    if (!hosts)
        return -1;
    int fd = listen_at(USUAL_PORT);
    if (fd < 0 && (fd = listen_at(0)) < 0)
        return failure_set(&sandbox->unusable, "rejected", "NotAllowed",
                           "sandbox.hosts: the proxy cannot listen on the sandbox's loopback: %s", strerror(errno));
    char host[INET6_ADDRSTRLEN];
    scoped_text char *url = text_format("http://127.0.0.1:%d", address_of_socket(fd, host));
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        setenv(variables[i], url, true);
    setenv("NODE_USE_ENV_PROXY", "1", false);
    set_exceptions(hosts);
    trust_upstreams(value_get(value_get(hello, "egress"), "upstreams"));
    record.reached = must(json_array());
    record.refused = must(json_array());
    return fd;
}

static void note(json_t *list, const char *host) {
    size_t index;
    const json_t *item;
    json_array_foreach (list, index, item)
        if (value_equals_text(item, host))
            return;
    if (list && index < EGRESS_REPORTED_MAX)
        json_array_append_new(list, json_string_nocheck(host));
}

void egress_note_reached(const char *host) {
    note(record.reached, host);
}

void egress_note_refused(const char *host) {
    note(record.refused, host);
}

void egress_begin_job(void) {
    record.job_is_running = true;
}

void egress_report(json_t *result, bool concurrent) {
    if (!record.reached || (concurrent && record.job_is_running))
        return;
    json_object_set_new(result, "reached_hosts", record.reached);
    json_object_set_new(result, "refused_hosts", record.refused);
    record.reached = must(json_array());
    record.refused = must(json_array());
    record.job_is_running = false;
}
