#include "worker/sandbox/docker/wire.h"

#include <arpa/inet.h>
#include <string.h>
#include <sys/param.h>

#include "common/base/memory.h"
#include "common/base/text.h"
#include "common/net/http/http.h"

#define DEFAULT_HOST "unix:///var/run/docker.sock"
#define AUTHORITY_MAX_BYTES 230
#define HEAD_MAX_BYTES 8192
#define ERROR_TEXT_MAX_BYTES 300
#define FRAME_HEADER_BYTES 8
#define CHANNEL_STDOUT 1
#define CHANNEL_LAST 3

static bool is_set(const char *variable) {
    return variable && *variable;
}

static int read_certificates(struct docker_endpoint *endpoint, const struct docker_variables *variables,
                             struct error *err) {
    scoped_text char *folder = is_set(variables->cert_path)
                                   ? text_copy(variables->cert_path)
                                   : text_format("%s/.docker", variables->home ? variables->home : "");
    const char *files[] = {endpoint->ca_file = text_format("%s/ca.pem", folder),
                           endpoint->cert_file = text_format("%s/cert.pem", folder),
                           endpoint->key_file = text_format("%s/key.pem", folder)};
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (access(files[i], R_OK) < 0)
            return error_set(err, ERROR_INVALID, "DOCKER_CERT_PATH: cannot read %s", files[i]);
    return 0;
}

int docker_endpoint_read(struct docker_endpoint *endpoint, const struct docker_variables *variables,
                         const char *address, struct error *err) {
    const char *host = address ? address : is_set(variables->host) ? variables->host : DEFAULT_HOST;
    *endpoint = (struct docker_endpoint){.name = text_copy(host)};
    const char *path = address ? NULL : text_after(host, "unix://");
    if (path && *path) {
        endpoint->url = text_copy("http://docker");
        endpoint->unix_socket = text_copy(path);
        return 0;
    }
    /* A worker that uses TLS never dials an engine without it. */
    bool tls = is_set(variables->tls) || (address && text_after(address, "https://"));
    const char *authority = text_after(host, !address ? "tcp://" : tls ? "https://" : "http://");
    size_t len =
        authority ? strspn(authority, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-:[]") : 0;
    if (len == 0 || len > AUTHORITY_MAX_BYTES || (authority[len] && strcmp(authority + len, "/") != 0))
        return error_set(err, ERROR_INVALID, "DOCKER_HOST: expected unix://PATH or tcp://HOST:PORT");
    const char *colon = strrchr(authority, ':');
    const char *port = colon && !strchr(colon, ']') ? "" : tls ? ":2376" : ":2375";
    endpoint->url = text_format("%s://%.*s%s", tls ? "https" : "http", (int)len, authority, port);
    return tls ? read_certificates(endpoint, variables, err) : 0;
}

void docker_endpoint_free(struct docker_endpoint *endpoint) {
    char *texts[] = {endpoint->name,    endpoint->url,       endpoint->unix_socket,
                     endpoint->ca_file, endpoint->cert_file, endpoint->key_file};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        free(texts[i]);
}

char *docker_filtered_path(const char *path, json_t *filters) {
    scoped_text char *text = must(json_dumps(filters, JSON_COMPACT));
    json_decref(filters);
    struct buffer filtered = {0};
    buffer_printf(&filtered, "%s&filters=", path);
    http_escape(&filtered, text, NULL);
    return filtered.data;
}

static void add_error_text(struct docker_output *output, const char *bytes, size_t len) {
    buffer_append(&output->error_text, bytes, MIN(len, ERROR_TEXT_MAX_BYTES - output->error_text.len));
}

static bool take_head_byte(struct docker_output *output, char byte) {
    struct buffer *head = &output->head;
    buffer_append(head, &byte, 1);
    if (!output->upgraded) {
        if (head->len < 4 || memcmp(head->data + head->len - 4, "\r\n\r\n", 4) != 0)
            return head->len < HEAD_MAX_BYTES;
        output->upgraded = text_after(head->data, "HTTP/1.1 101");
        if (!output->upgraded)
            add_error_text(output, head->data, strcspn(head->data, "\r"));
        buffer_free(head);
        return output->upgraded;
    }
    if (head->len < FRAME_HEADER_BYTES)
        return true;
    uint32_t len;
    memcpy(&len, head->data + 4, sizeof len);
    output->left = ntohl(len);
    output->from_guest = head->data[0] == CHANNEL_STDOUT;
    head->len = 0;
    return (unsigned char)head->data[0] <= CHANNEL_LAST && memcmp(head->data + 1, "\0\0\0", 3) == 0;
}

bool docker_output_read(struct docker_output *output, const char *bytes, size_t len, struct buffer *out) {
    for (size_t taken; len > 0; bytes += taken, len -= taken) {
        taken = output->left ? MIN(len, output->left) : 1;
        if (!output->left) {
            if (!take_head_byte(output, *bytes))
                return false;
            continue;
        }
        /* The engine writes a failed exec's message to stdout. A guest's first byte is the zero of a length. */
        output->from_guest = output->from_guest && (output->guest_spoke || *bytes == '\0');
        output->guest_spoke = output->guest_spoke || output->from_guest;
        if (output->from_guest)
            buffer_append(out, bytes, taken);
        else
            add_error_text(output, bytes, taken);
        output->left -= taken;
    }
    return true;
}

void docker_output_free(struct docker_output *output) {
    buffer_free(&output->error_text);
    buffer_free(&output->head);
    *output = (struct docker_output){0};
}
