#include "worker/sandbox/gvisor/templates.h"

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "worker/sandbox/gvisor/inbox.h"
#include "worker/sandbox/gvisor/snapshots.h"
#include "worker/sandbox/gvisor/start.h"
#include "worker/sandbox/local/template_table.h"
#include "worker/sandbox/run_dir.h"

#define RENEW_TIMEOUT_MS 10000

struct template {
    pthread_mutex_t lock;      /* Held while it is made, so that a burst waits for one template. */
    struct snapshot *snapshot; /* Or NULL. */
    bool failed;
    int64_t made_ms;
};

struct gvisor_templates {
    struct template_table table;
    const struct text_list *preload;
    struct template items[TEMPLATES_MAX];
};

struct gvisor_templates *gvisor_templates_open(const struct text_list *preload) {
    struct gvisor_templates *all = memory_zeroed(sizeof *all);
    *all = (struct gvisor_templates){.table.lock = PTHREAD_MUTEX_INITIALIZER, .preload = preload};
    for (size_t i = 0; i < TEMPLATES_MAX; i++)
        all->items[i] = (struct template){.lock = PTHREAD_MUTEX_INITIALIZER};
    return all;
}

void gvisor_templates_close(void *templates) {
    struct gvisor_templates *all = templates;
    for (size_t i = 0; i < TEMPLATES_MAX; i++)
        snapshot_release(all->items[i].snapshot);
    template_table_free(&all->table);
    free(all);
}

/* Returns NULL if no template can serve. The guest reads its options only once, so all those that it reads are part of
 * the key. Sandboxes with `env` or `hosts` get no template: these are seldom the same twice, and may be secret. */
static struct template *find(struct gvisor_templates *all, const struct local_plan *plan) {
    if (plan->snapshot || plan->quota.network || value_get(plan->options, "env") || value_get(plan->options, "hosts"))
        return NULL;
    scoped_json json_t *options = must(json_deep_copy(plan->options));
    json_object_del(options, "durable");
    json_object_del(options, "idle_timeout_s");
    scoped_text char *text = must(json_dumps(options, JSON_COMPACT | JSON_SORT_KEYS));
    scoped_text char *key = text_format("%s %s", plan->namespace, text);
    int index = template_table_find(&all->table, key);
    return index < 0 ? NULL : &all->items[index];
}

static void discard(struct template *template, bool failed) {
    snapshot_release(template->snapshot);
    template->snapshot = NULL;
    template->failed = failed;
}

/* Starts the plan's sandbox, and takes the template of it on the way. The sandbox is of use even if that fails. */
static int start_first(const struct gvisor_templates *all, struct template *template,
                       const struct local_machine *machine, struct local_plan plan, struct error *err) {
    if (gvisor_start(machine, &plan, err) < 0)
        return -1;
    scoped_json json_t *warm =
        value_pack("{sssOso}", "type", "warm", "options", plan.options, "preload", text_list_value(all->preload));
    struct error why;
    template->made_ms = clock_steady_ms();
    if (inbox_ask(plan.folder, warm, TEMPLATE_START_TIMEOUT_MS, &why) < 0 ||
        !(template->snapshot = gvisor_snapshot_take(machine, &plan, 0, &why))) {
        template_log_failure(&plan, why.message);
        template->failed = true;
        return 0;
    }
    /* Makes the renewal reseed this sandbox too. Otherwise the template would hold the random seeds that it goes on
     * using. */
    plan.from_template = true;
    scoped_json json_t *renewal = gvisor_snapshot_renewal(&plan);
    return inbox_ask(plan.folder, renewal, RENEW_TIMEOUT_MS, err);
}

/* Returns 0 if the sandbox has started, and 1 if the template has been discarded and there is no sandbox. */
static int start_copy(struct template *template, const struct local_machine *machine, struct local_plan plan,
                      struct snapshot *snapshot, struct error *err) {
    plan.snapshot = snapshot;
    plan.from_template = true;
    struct error why;
    if (gvisor_start(machine, &plan, &why) == 0)
        return 0;
    bool is_out_of_date = why.kind == ERROR_STALE;
    pthread_mutex_lock(&template->lock);
    if (template->snapshot == snapshot && !is_out_of_date)
        template_log_failure(&plan, why.message);
    if (template->snapshot == snapshot)
        discard(template, !is_out_of_date);
    pthread_mutex_unlock(&template->lock);
    return run_folder_destroy(plan.folder, err) < 0 ? -1 : 1;
}

int gvisor_templates_start(struct gvisor_templates *all, const struct local_machine *machine,
                           const struct local_plan *plan, struct error *err) {
    struct template *template = find(all, plan);
    int outcome = 1;
    for (int attempt = 0; template && outcome > 0 && attempt < 2; attempt++) {
        pthread_mutex_lock(&template->lock);
        if (clock_steady_ms() - template->made_ms > TEMPLATE_MAX_AGE_MS)
            discard(template, false);
        struct snapshot *snapshot = snapshot_hold(template->snapshot);
        if (!snapshot && !template->failed)
            outcome = start_first(all, template, machine, *plan, err);
        pthread_mutex_unlock(&template->lock);
        if (snapshot)
            outcome = start_copy(template, machine, *plan, snapshot, err);
        snapshot_release(snapshot);
    }
    return outcome > 0 ? gvisor_start(machine, plan, err) : outcome;
}
