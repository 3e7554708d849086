/* A numeric IPv4 or IPv6 address with a port, as the socket calls take it. No name is ever looked up, so the static
 * guest can use it too. */
#pragma once

#include <arpa/inet.h>
#include <stdint.h>

#include "common/base/error.h"

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t len;
};

int address_parse(struct address *address, const char *host, int64_t port, struct error *err);
/* Gives the socket's local address. Returns the port, or -1 with errno. */
int address_of_socket(int fd, char host[INET6_ADDRSTRLEN]);
