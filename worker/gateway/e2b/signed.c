/* Signed URLs of files, which an SDK makes by itself from a sandbox's access token. At a wildcard host, the URL names
 * its sandbox. Under E2B_SANDBOX_URL it does not, so the signature is tried against each sandbox that Redis lists.
 * Anyone can ask for that search, so it is bounded, and few run at once. */
#include <string.h>

#include "common/base/clock.h"
#include "worker/gateway/e2b/routes.h"
#include "worker/gateway/scope.h"

#define SEARCHES_MAX 8
#define SEARCH_MAX_SANDBOXES 10000
#define PAGE_SANDBOXES 500

struct e2b_search {
    struct e2b_signed url;
    request_fn *on_valid;
    struct gateway *gateway; /* Set while this search is counted in gateway->e2b_searches. */
    size_t key, seen;
};

bool e2b_is_signed(const struct request *request) {
    return request->e2b->port == E2B_ENVD_PORT && strcmp(exchange_path(request->exchange), "/files") == 0 &&
           exchange_query(request->exchange, "signature") &&
           (request->route->handle == e2b_route_download || request->route->handle == e2b_route_upload);
}

void e2b_search_close(struct e2b_search *search) {
    if (!search)
        return;
    if (search->gateway)
        search->gateway->e2b_searches--;
    free(search->url.path);
    free(search->url.user);
    free(search->url.expiration);
    free(search->url.signature);
    free(search);
}

/* owner is NULL if the signature is nobody's. */
static void conclude(struct request *request, const struct identity *owner) {
    request_fn *on_valid = request->e2b->search->on_valid;
    e2b_search_close(request->e2b->search);
    request->e2b->search = NULL;
    if (!owner) {
        exchange_fail(request->exchange, 401, "Unauthorized", "the signature is not that of any sandbox");
        return;
    }
    request->identity = owner;
    limits_give_back(&request->connection);
    if (request_take_one(request, LIMIT_REQUESTS, &request->connection))
        on_valid(request);
}

static const struct identity *searched_user(const struct e2b_search *search) {
    const struct keys *keys = search->gateway->keys;
    return keys->count ? &keys->items[search->key].identity : &search->gateway->anyone;
}

/* Passes over the further keys of a user who has several. False after the last user. */
static bool go_to_next_user(struct e2b_search *search) {
    const struct keys *keys = search->gateway->keys;
    while (++search->key < keys->count)
        if (keys_find_tag(keys, searched_user(search)->tag) == searched_user(search))
            return true;
    return false;
}

static view_fn on_page;

static void ask_for_page(struct request *request, const char *after) {
    const struct identity *user = searched_user(request->e2b->search);
    scoped_text char *prefix = scope_session(user, E2B_ID_PREFIX);
    struct session_filter filter = {.prefix = prefix, .after = after, .limit = PAGE_SANDBOXES, .descending = true};
    request->query = view_sessions(request->gateway->dispatcher->view, user->namespace, &filter, on_page, request);
}

static void on_page(void *arg, json_t *answer, const struct error *err) {
    struct request *request = arg;
    struct e2b_search *search = request->e2b->search;
    if (!request_redis_answered(request, err))
        return;
    const struct identity *user = searched_user(search);
    size_t i;
    json_t *session;
    json_array_foreach (value_get(answer, "sessions"), i, session) {
        scope_strip_field(user, session, "session");
        const char *id = value_get_text(session, "session");
        if (id && e2b_id_is_valid(id) && e2b_signature_matches(&search->url, user, id)) {
            memcpy(request->e2b->id, id, E2B_ID_SIZE);
            conclude(request, user);
            return;
        }
    }
    search->seen += value_get(answer, "next") ? PAGE_SANDBOXES : i;
    if (search->seen >= SEARCH_MAX_SANDBOXES)
        exchange_fail(request->exchange, 401, "Unauthorized",
                      "the signature is not that of the first %d sandboxes; use a wildcard host", SEARCH_MAX_SANDBOXES);
    else if (value_get(answer, "next") || go_to_next_user(search))
        ask_for_page(request, value_get_text(answer, "next"));
    else
        conclude(request, NULL);
}

void e2b_check_signature(struct request *request, const char *operation, request_fn *on_valid) {
    if (!e2b_is_signed(request)) {
        on_valid(request);
        return;
    }
    struct gateway *gateway = request->gateway;
    const char *id = request->e2b->id;
    struct e2b_search *search = request->e2b->search = memory_zeroed(sizeof *search);
    struct e2b_signed *url = &search->url;
    search->on_valid = on_valid;
    url->operation = operation;
    double expires_s = 1e12;
    if (!request_query_text(request, "path", &url->path) || !request_query_text(request, "username", &url->user) ||
        !request_query_text(request, "signature", &url->signature) ||
        !request_query_text(request, "signature_expiration", &url->expiration) ||
        !request_query_number(request, "signature_expiration", 0, 1e12, &expires_s))
        return;
    if (expires_s * 1000 < (double)clock_wall_ms()) {
        exchange_fail(request->exchange, 401, "Unauthorized", "signature is already expired");
    } else if (*id) {
        const struct identity *owner = e2b_id_owner(id, gateway->keys, &gateway->anyone);
        conclude(request, owner && e2b_signature_matches(url, owner, id) ? owner : NULL);
    } else if (gateway->e2b_searches >= SEARCHES_MAX) {
        exchange_fail(request->exchange, 429, "TooManyRequests", "%d signatures are being checked, which is the limit",
                      SEARCHES_MAX);
    } else if (request_needs_redis(request)) {
        search->gateway = gateway;
        gateway->e2b_searches++;
        ask_for_page(request, NULL);
    }
}
