/* Resolves the address that the HTTP server was given, and opens its listening socket. */
#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/net/httpd/internal.h"

static bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

static int bind_to(const struct addrinfo *place, const struct httpd_options *options, char address[64],
                   struct error *err) {
    if (options->loopback_only && !is_loopback(place->ai_addr))
        return error_set(err, ERROR_INVALID, "%s is not a loopback address", options->listen);
    scoped_fd int fd = socket(place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    struct sockaddr_storage bound;
    socklen_t len = sizeof bound;
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
        bind(fd, place->ai_addr, place->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &len) < 0)
        return error_errno(err, "listen on %s", options->listen);
    char host[INET6_ADDRSTRLEN] = "", port[8] = "";
    getnameinfo((struct sockaddr *)&bound, len, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    (void)snprintf(address, 64, place->ai_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    return take_fd(&fd);
}

int httpd_listen(const struct httpd_options *options, char address[64], struct error *err) {
    const char *text = options->listen, *colon = strrchr(text, ':');
    if (!colon)
        return error_set(err, ERROR_SYSTEM, "%s is not HOST:PORT", text);
    size_t bracket = text[0] == '[' && colon[-1] == ']';
    scoped_text char *host = memory_copy(text + bracket, (size_t)(colon - text) - 2 * bracket);
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int status = getaddrinfo(*host ? host : "0.0.0.0", colon + 1, &hints, &found);
    if (status)
        return error_set(err, ERROR_SYSTEM, "listen on %s: %s", text, gai_strerror(status));
    const struct addrinfo *place = found; /* IPv4 for choice: some clients of `localhost` try nothing else. */
    while (place && place->ai_family != AF_INET)
        place = place->ai_next;
    int fd = bind_to(place ? place : found, options, address, err);
    freeaddrinfo(found);
    return fd;
}
