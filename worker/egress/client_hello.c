#include "worker/egress/client_hello.h"

#include "common/base/buffer.h"

#define RECORD_HANDSHAKE 22
#define MESSAGE_CLIENT_HELLO 1
#define EXTENSION_SERVER_NAME 0
#define VERSION_AND_RANDOM_BYTES 34
#define RECORDS_MAX_COUNT 64

/* Reading past the end returns no bytes, and sets `overrun`. */
struct cursor {
    const uint8_t *at;
    size_t left;
    bool overrun;
};

static struct cursor take(struct cursor *from, size_t len) {
    from->overrun |= len > from->left;
    if (from->overrun)
        return (struct cursor){.overrun = true};
    struct cursor part = {from->at, len, false};
    from->at += len;
    from->left -= len;
    return part;
}

static size_t take_number(struct cursor *from, size_t size) {
    struct cursor bytes = take(from, size);
    size_t number = 0;
    for (size_t i = 0; i < bytes.left; i++)
        number = number << 8 | bytes.at[i];
    return number;
}

/* Bytes that follow their length. */
static struct cursor take_vector(struct cursor *from, size_t length_size) {
    return take(from, take_number(from, length_size));
}

static bool read_server_name(struct cursor extension, struct host *server) {
    struct cursor list = take_vector(&extension, 2);
    size_t type = take_number(&list, 1);
    struct cursor name = take_vector(&list, 2);
    return !name.overrun && !extension.left && !list.left && type == 0 &&
           host_parse(server, (const char *)name.at, name.left) && !server->port;
}

static bool read_body(struct cursor body, struct host *server) {
    take(&body, VERSION_AND_RANDOM_BYTES);
    take_vector(&body, 1); /* The session's id. */
    take_vector(&body, 2); /* Cipher suites. */
    take_vector(&body, 1); /* Compression methods. */
    struct cursor extensions = body.left ? take_vector(&body, 2) : (struct cursor){0};
    while (extensions.left && !extensions.overrun) {
        size_t type = take_number(&extensions, 2);
        struct cursor extension = take_vector(&extensions, 2);
        if (type == EXTENSION_SERVER_NAME && (*server->name || !read_server_name(extension, server)))
            return false;
    }
    return !body.overrun && !body.left && !extensions.overrun;
}

/* Any type of record, since a server may skip one that comes before the hello. */
bool client_hello_may_begin(char first) {
    return first >= 20 && first <= 24;
}

enum client_hello client_hello_read(const char *bytes, size_t len, struct host *server) {
    struct cursor records = {(const uint8_t *)bytes, len < CLIENT_HELLO_MAX_BYTES ? len : CLIENT_HELLO_MAX_BYTES,
                             false};
    scoped_buffer struct buffer joined = {0};
    *server = (struct host){0};
    for (int count = 0; records.left; count++) {
        if (take_number(&records, 1) != RECORD_HANDSHAKE || count == RECORDS_MAX_COUNT)
            return CLIENT_HELLO_INVALID;
        take(&records, 2); /* The version. */
        struct cursor fragment = take_vector(&records, 2);
        if (fragment.overrun)
            break;
        if (!fragment.left)
            return CLIENT_HELLO_INVALID;
        buffer_append(&joined, fragment.at, fragment.left);
        struct cursor message = {(const uint8_t *)joined.data, joined.len, false};
        if (take_number(&message, 1) != MESSAGE_CLIENT_HELLO)
            return CLIENT_HELLO_INVALID;
        struct cursor body = take_vector(&message, 3);
        if (!body.overrun)
            return !message.left && read_body(body, server) ? CLIENT_HELLO_READ : CLIENT_HELLO_INVALID;
    }
    return len < CLIENT_HELLO_MAX_BYTES ? CLIENT_HELLO_WANTS_MORE : CLIENT_HELLO_INVALID;
}
