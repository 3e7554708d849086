/* Lists and kills E2B sandboxes by their labels. The sweep uses that, and so does the search for a stray: a sandbox
 * that was made by a create request whose answer was an error or was lost. */
#include <assert.h>

#include "common/base/log.h"
#include "common/base/memory.h"
#include "worker/sandbox/e2b/e2b.h"

#define MAX_PAGES 1000
#define MAX_STRAY_SEARCHES 256
#define SEARCH_FIRST_DELAY_MS 500
#define SEARCH_REPEATS 8 /* At doubling delays, which outlast the 70 s that the API gives a request. */

struct listing {
    struct e2b_site *e2b;
    json_t *labels;
    bool old_route;
    unsigned pages;
    struct buffer refs; /* Of struct sandbox_ref. */
    site_listed_fn *listed;
    void *arg;
};

struct bulk_kill {
    struct e2b_site *e2b;
    size_t pending, found;
    struct error err; /* Its kind is 0 until a kill fails. */
    void (*ended)(struct bulk_kill *bulk_kill);
    done_fn *done;
    void *arg;
    json_t *labels; /* Only in a search for a stray. */
    unsigned repeats;
};

static void on_page(void *arg, const struct e2b_answer *answer, const struct error *err);

static void ask_for_page(struct listing *listing, const char *token) {
    scoped_buffer struct buffer path = {0};
    buffer_printf(&path, "%s", listing->old_route ? "/sandboxes?metadata=" : "/v2/sandboxes?limit=100&metadata=");
    e2b_metadata_query(&path, listing->labels);
    if (token) {
        buffer_printf(&path, "&nextToken=");
        http_escape(&path, token, NULL);
    }
    e2b_send(listing->e2b, &(struct e2b_request){.method = "GET", .path = path.data}, on_page, listing);
}

static void end_listing(struct listing *listing, const struct error *err) {
    size_t count = err ? 0 : listing->refs.len / sizeof(struct sandbox_ref);
    listing->listed(listing->arg, (const struct sandbox_ref *)listing->refs.data, count, err);
    json_decref(listing->labels);
    buffer_free(&listing->refs);
    free(listing);
}

/* Checks the labels again, because what is listed may get killed and a server might ignore the filter. */
static void take_item(struct listing *listing, const json_t *item) {
    const json_t *metadata = value_get(item, "metadata");
    const char *id = value_get_text(metadata, E2B_LABEL_ID), *handle = value_get_text(item, "sandboxID"), *key;
    json_t *wanted;
    json_object_foreach (listing->labels, key, wanted)
        if (!json_equal(value_get(metadata, key), wanted))
            return;
    if (!backend_id_is_valid(id) || !e2b_handle_is_valid(handle))
        return;
    struct sandbox_ref ref = backend_ref(&listing->e2b->site, id);
    snprintf(ref.handle, sizeof ref.handle, "%s", handle);
    buffer_append(&listing->refs, &ref, sizeof ref);
}

static void on_page(void *arg, const struct e2b_answer *answer, const struct error *err) {
    struct listing *listing = arg;
    struct error unreadable;
    if (answer->status == 404 && !listing->old_route && listing->pages == 0) {
        listing->old_route = true;
        ask_for_page(listing, NULL);
        return;
    }
    if (err) {
        end_listing(listing, err);
        return;
    }
    if (!json_is_array(answer->json) || ++listing->pages > MAX_PAGES) {
        error_set(&unreadable, ERROR_TRANSIENT, "the API's answer is not a list of at most %d pages", MAX_PAGES);
        end_listing(listing, &unreadable);
        return;
    }
    listing->e2b->old_list = listing->old_route;
    for (size_t i = 0; i < json_array_size(answer->json); i++)
        take_item(listing, json_array_get(answer->json, i));
    if (answer->next_token && *answer->next_token)
        ask_for_page(listing, answer->next_token);
    else
        end_listing(listing, NULL);
}

void e2b_list(struct e2b_site *e2b, const json_t *labels, site_listed_fn *listed, void *arg) {
    struct listing *listing = memory_zeroed(sizeof *listing);
    *listing = (struct listing){
        .e2b = e2b, .labels = must(json_deep_copy(labels)), .old_route = e2b->old_list, .listed = listed, .arg = arg};
    ask_for_page(listing, NULL);
}

static void on_one_killed(void *arg, const struct error *err) {
    struct bulk_kill *bulk_kill = arg;
    if (err)
        bulk_kill->err = *err;
    if (--bulk_kill->pending == 0)
        bulk_kill->ended(bulk_kill);
}

static void kill_listed(void *arg, const struct sandbox_ref *refs, size_t count, const struct error *err) {
    struct bulk_kill *bulk_kill = arg;
    bulk_kill->err.kind = 0;
    bulk_kill->found = count;
    bulk_kill->pending = count + 1;
    for (size_t i = 0; i < count; i++)
        e2b_kill(bulk_kill->e2b, refs[i].handle, on_one_killed, bulk_kill);
    on_one_killed(bulk_kill, err);
}

static void report_bulk_kill(struct bulk_kill *bulk_kill) {
    bulk_kill->done(bulk_kill->arg, bulk_kill->err.kind ? &bulk_kill->err : NULL);
    free(bulk_kill);
}

void e2b_kill_labelled(struct e2b_site *e2b, const json_t *labels, done_fn *done, void *arg) {
    struct bulk_kill *bulk_kill = memory_zeroed(sizeof *bulk_kill);
    *bulk_kill = (struct bulk_kill){.e2b = e2b, .ended = report_bulk_kill, .done = done, .arg = arg};
    e2b_list(e2b, labels, kill_listed, bulk_kill);
}

static void end_search(struct bulk_kill *search) {
    assert(search->e2b->stray_searches > 0);
    search->e2b->stray_searches--;
    json_decref(search->labels);
    free(search);
}

static void search_once(void *arg, const struct error *err) {
    struct bulk_kill *search = arg;
    if (err)
        end_search(search);
    else
        e2b_list(search->e2b, search->labels, kill_listed, search);
}

static void on_searched(struct bulk_kill *search) {
    struct backend_context *context = search->e2b->site.context;
    bool killed = search->found && !search->err.kind;
    if (killed)
        log_info("e2b_stray_killed", "{ss}", "sandbox", value_get_text(search->labels, E2B_LABEL_ID));
    if (killed || context->closing || search->repeats == SEARCH_REPEATS)
        end_search(search);
    else
        backend_after(context, (int64_t)SEARCH_FIRST_DELAY_MS << search->repeats++, search_once, search);
}

/* A stray that is not found ends by itself, at the short timeout that it was made with. */
void e2b_kill_stray(struct e2b_site *e2b, const json_t *labels) {
    if (e2b->site.context->closing || e2b->stray_searches == MAX_STRAY_SEARCHES)
        return;
    e2b->stray_searches++;
    struct bulk_kill *search = memory_zeroed(sizeof *search);
    *search = (struct bulk_kill){.e2b = e2b, .ended = on_searched, .labels = must(json_deep_copy(labels))};
    search_once(search, NULL);
}
