#include "worker/fleet/upkeep/survey.h"

#include <assert.h>
#include <string.h>
#include <utlist.h>

#include "common/base/clock.h"
#include "common/base/log.h"
#include "worker/fleet/redis/stored.h"
#include "worker/fleet/upkeep/journal.h"

#define MAX_CHECKS 16 /* Guests that are checked at once. Each check may hold a whole journal in memory. */
#define RETRY_MS 250

struct site_survey {
    struct survey *survey;
    char *name;
    enum { SITE_UNLISTED, SITE_CHECKING, SITE_CHECKED } stage;
    int64_t era;  /* The era that `stage` refers to. */
    json_t *held; /* The ids of listed sandboxes that this worker had a link to, and has yet to ask about. */
    bool busy;    /* A listing or a call to Redis is under way. */
    int64_t retry_at_ms;
    struct site_survey *next;
};

/* One guest, from the request for its journal to Redis's answer. */
struct check {
    struct survey *survey;
    struct site_survey *site;
    struct sandbox_ref ref;
    int64_t era, after;
    struct link *own_link; /* NULL if it uses the link that the worker had. */
    bool recalling, gone;
    struct check *prev, *next;
};

struct survey {
    struct tenant *tenant;
    struct reaper *reaper;
    const struct survey_hooks *hooks;
    void *arg;
    bool served; /* Redis has answered a heartbeat. */
    int64_t era;
    struct site_survey *sites;
    struct check *checks;
    size_t check_count;
};

struct survey *survey_open(struct tenant *tenant, struct reaper *reaper, const struct survey_hooks *hooks, void *arg) {
    struct survey *survey = memory_zeroed(sizeof *survey);
    *survey = (struct survey){.tenant = tenant, .reaper = reaper, .hooks = hooks, .arg = arg};
    return survey;
}

static bool can_call(const struct survey *survey) {
    return survey->tenant->joined && !survey->tenant->context->leaving && script_can_call(survey->tenant);
}

static void advance(struct site_survey *site);

static void check_close(struct check *check) {
    DL_DELETE(check->survey->checks, check);
    check->survey->check_count--;
    free(check);
}

static void on_recovered(void *arg, const struct script_reply *reply, const struct error *err) {
    struct check *check = arg;
    struct site_survey *site = check->site;
    const struct tenant *tenant = check->survey->tenant;
    const char *session = reply ? value_get_text(reply->answer, "session") : NULL;
    if (session)
        log_info("recovered", "{ssssss}", "namespace", tenant->namespace, "session", strchr(session, ':') + 1,
                 "sandbox", check->ref.id);
    if (reply && !tenant->context->stopped)
        reaper_carry_out(check->survey->reaper, reply, NULL, NULL);
    check_close(check);
    site->retry_at_ms = 0;
    advance(site);
}

static void close_own_link(struct check *check) {
    struct link *link = check->own_link;
    check->own_link = NULL;
    if (link)
        link_close(link);
}

/* journal is NULL if the guest has none, or is gone. */
static void recover(struct check *check, const json_t *journal) {
    const struct survey *survey = check->survey;
    scoped_buffer struct buffer results = {0};
    json_t *args = journal_verify((struct note_key){survey->tenant->secret, check->ref.id}, journal, &results);
    json_object_update_new(args, value_pack("{sIsbssss}", "era", (json_int_t)check->era, "gone", check->gone, "site",
                                            check->site->name, "sandbox", check->ref.id));
    close_own_link(check);
    script_call(survey->tenant, SCRIPT_RECOVER, args, &(struct bytes){results.data, results.len}, results.len > 0,
                on_recovered, check);
}

/* After a failure, Redis hands the sandbox out again. */
static void on_recalled(void *arg, json_t *journal) {
    struct check *check = arg;
    check->recalling = false;
    if (journal)
        recover(check, journal);
    else
        check_close(check);
}

static void recall(struct check *check, struct link *link) {
    check->recalling = link_recall(link, check->era, check->after, on_recalled, check);
    if (!check->recalling)
        recover(check, NULL);
}

static void on_linked(void *arg) {
    struct check *check = arg;
    recall(check, check->own_link);
}

static void check_abandon(struct check *check) {
    bool recalling = check->recalling;
    close_own_link(check); /* Closing the link fails a pending recall, whose callback frees the check. */
    if (!recalling)
        check_close(check);
}

static void on_broken(void *arg, const struct error *err) {
    struct check *check = arg;
    check->gone = err->kind == ERROR_GONE;
    if (!check->recalling && (check->gone || err->kind == ERROR_STALE || err->kind == ERROR_INVALID))
        recover(check, NULL);
    else
        check_abandon(check);
}

static void check_start(struct site_survey *site, const json_t *due) {
    static const struct link_hooks hooks = {.ready = on_linked, .broken = on_broken};
    struct survey *survey = site->survey;
    struct sandbox_ref ref = stored_ref(value_get_text(due, "ref"));
    struct check *check;
    DL_FOREACH (survey->checks, check)
        if (strcmp(check->ref.id, ref.id) == 0)
            return;
    check = memory_zeroed(sizeof *check);
    *check = (struct check){
        .survey = survey, .site = site, .ref = ref, .era = site->era, .after = value_get_int(due, "after", 0)};
    DL_APPEND(survey->checks, check);
    survey->check_count++;
    struct link *held = survey->hooks->find_link(survey->arg, ref.id);
    if (held)
        recall(check, held);
    else
        check->own_link =
            link_open(survey->tenant->context->io.sandboxes, &ref,
                      &(struct link_hello){.observer = true, .secret = survey->tenant->secret}, &hooks, check);
}

static void on_surveyed(void *arg, const struct script_reply *reply, const struct error *err) {
    struct site_survey *site = arg;
    site->busy = false;
    site->retry_at_ms = clock_steady_ms() + RETRY_MS;
    if (!script_says(reply, "surveyed") || !can_call(site->survey))
        return;
    site->stage = value_get_int(reply->answer, "left", 0) ? SITE_CHECKING : SITE_CHECKED;
    size_t index;
    const json_t *due;
    json_array_foreach (value_get(reply->answer, "due"), index, due)
        check_start(site, due);
}

/* Takes listed, which may be NULL. */
static void ask(struct site_survey *site, json_t *listed) {
    const struct survey *survey = site->survey;
    size_t limit = survey->check_count < MAX_CHECKS ? MAX_CHECKS - survey->check_count : 0;
    json_t *held = must(json_array());
    for (size_t left; json_array_size(held) < limit && (left = json_array_size(site->held));) {
        json_array_append(held, json_array_get(site->held, left - 1));
        json_array_remove(site->held, left - 1);
    }
    site->busy = true;
    script_call(survey->tenant, SCRIPT_SURVEY,
                value_pack("{sIssso*sosI}", "era", (json_int_t)site->era, "site", site->name, "listed", listed, "held",
                           held, "limit", (json_int_t)limit),
                NULL, 0, on_surveyed, site);
}

static void on_listed(void *arg, const struct sandbox_ref *refs, size_t count, const struct error *err) {
    struct site_survey *site = arg;
    const struct survey *survey = site->survey;
    site->busy = false;
    site->retry_at_ms = clock_steady_ms() + RETRY_MS;
    if (err || !can_call(survey))
        return;
    json_t *listed = must(json_array());
    json_array_clear(site->held);
    for (const struct sandbox_ref *ref = refs; ref < refs + count; ref++) {
        scoped_text char *text = stored_ref_text(ref);
        json_array_append_new(listed, json_string(text));
        if (survey->hooks->find_link(survey->arg, ref->id))
            json_array_append_new(site->held, json_string(ref->id));
    }
    ask(site, listed);
}

static void advance(struct site_survey *site) {
    const struct survey *survey = site->survey;
    const struct tenant *tenant = survey->tenant;
    if (site->busy || !can_call(survey))
        return;
    if (site->era != survey->era) {
        site->era = survey->era;
        site->stage = SITE_UNLISTED;
    }
    if (clock_steady_ms() < site->retry_at_ms)
        return;
    if (site->stage == SITE_UNLISTED) {
        site->busy = true;
        sandboxes_list_site(tenant->context->io.sandboxes, site->name, tenant->fleet_id, tenant->namespace, on_listed,
                            site);
    } else if (site->stage == SITE_CHECKING && survey->check_count < MAX_CHECKS) {
        ask(site, NULL);
    }
}

static struct site_survey *find_site(const struct survey *survey, const json_t *name) {
    struct site_survey *site = survey->sites;
    while (site && !value_equals_text(name, site->name))
        site = site->next;
    return site;
}

void survey_tick(struct survey *survey) {
    if (!survey->era)
        return;
    size_t index;
    const json_t *name;
    json_array_foreach (sandboxes_sites(survey->tenant->context->io.sandboxes), index, name) {
        struct site_survey *site = find_site(survey, name);
        if (!site) {
            site = memory_zeroed(sizeof *site);
            *site = (struct site_survey){
                .survey = survey, .name = text_copy(json_string_value(name)), .held = must(json_array())};
            LL_PREPEND(survey->sites, site);
        }
        advance(site);
    }
}

static bool has_listed_all(const struct survey *survey) {
    size_t index;
    const json_t *name;
    json_array_foreach (sandboxes_sites(survey->tenant->context->io.sandboxes), index, name) {
        const struct site_survey *site = find_site(survey, name);
        if (!site || site->era != survey->era || site->stage == SITE_UNLISTED)
            return false;
    }
    return true;
}

void survey_add_to_heartbeat(const struct survey *survey, json_t *args) {
    json_object_update_new(args, value_pack("{sbsIsI}", "served", survey->served, "listed",
                                            (json_int_t)(has_listed_all(survey) ? survey->era : 0), "unreachable_ms",
                                            (json_int_t)survey->tenant->context->settings->unreachable_timeout_ms));
}

void survey_read_heartbeat(struct survey *survey, const json_t *answer) {
    int64_t era = value_get_int(answer, "era", 0);
    bool changed = survey->served && era != survey->era;
    survey->served = true;
    survey->era = era;
    if (!changed)
        return;
    log_warn("redis_changed", "{sssI}", "namespace", survey->tenant->namespace, "era", (json_int_t)era);
    survey->hooks->begun(survey->arg);
    survey_tick(survey);
}

void survey_stop(struct survey *survey) {
    struct check *check, *next;
    DL_FOREACH_SAFE (survey->checks, check, next)
        if (check->own_link)
            check_abandon(check);
}

void survey_close(struct survey *survey) {
    assert(!survey->checks);
    struct site_survey *site, *next;
    LL_FOREACH_SAFE (survey->sites, site, next) {
        assert(!site->busy);
        json_decref(site->held);
        free(site->name);
        free(site);
    }
    free(survey);
}
