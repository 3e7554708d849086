#include "worker/egress/addresses.h"

#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"

struct range {
    uint8_t start[16];
    unsigned bits;
};

static const struct range inner_ipv4[] = {
    {{0}, 8},                 /* Linux takes 0.0.0.0 for this machine. */
    {{10}, 8},                /* Private. */
    {{100, 64}, 10},          /* Carriers, clusters, and one cloud's metadata service. */
    {{127}, 8},               /* Loopback. */
    {{168, 63, 129, 16}, 32}, /* Azure's host agent. */
    {{169, 254}, 16},         /* Link-local, with most clouds' metadata services. */
    {{172, 16}, 12},          /* Private. */
    {{192, 0, 0}, 24},        /* Protocol assignments. */
    {{192, 168}, 16},         /* Private. */
    {{198, 18}, 15},          /* For benchmarks, and used as a private range. */
    {{224}, 3},               /* Multicast, reserved and broadcast. */
};
static const struct range global_ipv6 = {{0x20}, 3}, nat64 = {{0x00, 0x64, 0xff, 0x9b}, 96};
/* Teredo, among other protocol assignments, and 6to4. Both lead to an IPv4 address that the peer chooses. */
static const struct range tunnelled_ipv6[] = {{{0x20, 0x01}, 23}, {{0x20, 0x02}, 16}};

static bool is_in(const uint8_t *bytes, const struct range *ranges, size_t count) {
    for (const struct range *range = ranges; range < ranges + count; range++) {
        unsigned whole = range->bits / 8, rest = range->bits % 8;
        if (memcmp(bytes, range->start, whole) == 0 && (!rest || !((bytes[whole] ^ range->start[whole]) >> (8 - rest))))
            return true;
    }
    return false;
}

/* False for loopback, private, link-local, multicast and reserved ranges, and for what translates to one of them. */
static bool is_public(const struct address *address) {
    if (address->any.sa_family == AF_INET)
        return !is_in((const uint8_t *)&address->v4.sin_addr, inner_ipv4, COUNT_OF(inner_ipv4));
    const uint8_t *bytes = address->v6.sin6_addr.s6_addr;
    if (is_in(bytes, &nat64, 1))
        return !is_in(bytes + 12, inner_ipv4, COUNT_OF(inner_ipv4));
    return is_in(bytes, &global_ipv6, 1) && !is_in(bytes, tunnelled_ipv6, COUNT_OF(tunnelled_ipv6));
}

struct host address_to_host(const struct address *address) {
    bool is_v4 = address->any.sa_family == AF_INET;
    struct host host = {.port = ntohs(is_v4 ? address->v4.sin_port : address->v6.sin6_port), .is_address = true};
    char text[INET6_ADDRSTRLEN] = "";
    inet_ntop(address->any.sa_family, is_v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr, text,
              sizeof text);
    (void)snprintf(host.name, sizeof host.name, is_v4 ? "%s" : "[%s]", text);
    return host;
}

bool address_is_permitted(const struct address *address, const struct text_list *allowed) {
    struct host host = address_to_host(address);
    return is_public(address) || hosts_name(allowed, &host);
}
