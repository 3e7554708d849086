#include "worker/gateway/limits.h"

#include <stdio.h>
#include <sys/param.h>
#include <uthash.h>

#include "common/base/memory.h"
#include "common/client/client.h"
#include "common/net/httpd/httpd.h"

#define TRANSFERS_MAX 64
#define CONTROL_MAX_BYTES (16 * MIB)

struct user_shares {
    char name[NAMESPACE_MAX_BYTES + USER_MAX_BYTES + 2];
    struct share of[LIMIT_COUNT];
    UT_hash_handle hh;
};

static const char *const units[LIMIT_COUNT] = {
    [LIMIT_JOBS] = "waiting jobs",
    [LIMIT_JOB_BYTES] = "bytes of waiting jobs",
    [LIMIT_CONTROL_JOBS] = "waiting cancels and tool answers",
    [LIMIT_CONTROL_BYTES] = "bytes of waiting cancels and tool answers",
    [LIMIT_REQUESTS] = "open requests",
    [LIMIT_TRANSFERS] = "transfers of large files",
    [LIMIT_PORT_CONNECTIONS] = "connections to ports",
    [LIMIT_BODY_BYTES] = "bytes of bodies",
};

void limits_init(struct limits *limits, const struct settings *settings) {
    size_t wanted = (size_t)settings->max_requests;
    size_t jobs = settings->embedded ? MIN(wanted, CLIENT_EMBEDDED_MAX_JOBS) : wanted;
    size_t bytes = settings->embedded ? CLIENT_EMBEDDED_MAX_BYTES : CLIENT_DEFAULT_MAX_BYTES;
    *limits = (struct limits){.of = {[LIMIT_JOBS] = {.capacity = jobs},
                                     [LIMIT_JOB_BYTES] = {.capacity = bytes},
                                     [LIMIT_CONTROL_JOBS] = {.capacity = jobs},
                                     [LIMIT_CONTROL_BYTES] = {.capacity = MIN(bytes, CONTROL_MAX_BYTES)},
                                     [LIMIT_REQUESTS] = {.capacity = wanted + SPARE_REQUESTS},
                                     [LIMIT_TRANSFERS] = {.capacity = TRANSFERS_MAX},
                                     [LIMIT_PORT_CONNECTIONS] = {.capacity = (wanted + 3) / 4},
                                     [LIMIT_BODY_BYTES] = {.capacity = HTTPD_ROOM_BYTES}}};
}

void limits_divide(struct limits *limits) {
    for (size_t i = 0; i < LIMIT_COUNT; i++)
        limits->of[i].divided = true;
}

struct share *limits_share(struct limits *limits, const struct identity *user, enum limit limit) {
    struct user_shares *shares;
    char name[sizeof shares->name];
    (void)snprintf(name, sizeof name, "%s:%s", user->namespace, user->user);
    HASH_FIND_STR(limits->users, name, shares);
    if (!shares) {
        shares = memory_zeroed(sizeof *shares);
        memcpy(shares->name, name, strlen(name));
        for (size_t i = 0; i < LIMIT_COUNT; i++)
            shares->of[i].limit = &limits->of[i];
        HASH_ADD_STR(limits->users, name, shares);
    }
    return &shares->of[limit];
}

int limits_take(struct limits *limits, const struct identity *user, enum limit limit, size_t amount,
                struct holding *holding, struct error *err) {
    assert(!holding->share);
    struct share *share = limits_share(limits, user, limit);
    if (!share_has_room(share, amount))
        return error_set(err, ERROR_FULL, "%s has %zu %s, and %s is %zu",
                         share->limit->divided ? "this user" : "the gateway", share->used, units[limit],
                         share->limit->divided ? "the user's share" : "the limit", share_most(share));
    share_take(share, amount);
    *holding = (struct holding){share, amount};
    return 0;
}

void limits_give_back(struct holding *holding) {
    if (holding->share)
        share_give_back(holding->share, holding->amount);
    *holding = (struct holding){0};
}

void limits_free(struct limits *limits) {
    struct user_shares *shares = limits->users;
    HASH_CLEAR(hh, limits->users);
    while (shares) {
        struct user_shares *next = shares->hh.next;
        free(shares);
        shares = next;
    }
}
