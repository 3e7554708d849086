/* The four promises, as callers see them, and that no fault is reported which did not happen. */
#include <string.h>

#include "tests/simulation/sim.h"

#define MAX_ATTEMPTS 3

/* What a session's caller has been led to believe. */
struct belief {
    const json_t *state; /* NULL if the session does not exist. */
    bool gone, unsaved;
    int64_t busy_at_ms;
};

static long incarnation_of(const char *member) {
    return strchr(member, '+') ? strtol(strchr(member, '+'), NULL, 10) : 0;
}

static void check_heartbeat(const char *member, const json_t *answer) {
    if (value_has_text(answer, "verdict", "alive") && json_object_get(sim.dead_members, member))
        sim_violation("%s came back from the dead", member);
    if (value_has_text(answer, "verdict", "alive") && incarnation_of(member) > node_named(member)->incarnation)
        node_named(member)->incarnation = incarnation_of(member);
    size_t index;
    json_t *dead;
    json_array_foreach (value_get(answer, "dead"), index, dead) {
        const struct node *node = node_named(json_string_value(dead));
        if (!node->dead && !node->troubled && incarnation_of(json_string_value(dead)) >= node->incarnation)
            sim_violation("%s was declared dead through no fault of its own", node->id);
        json_object_set_new(sim.dead_members, json_string_value(dead), json_true());
    }
}

static void check_epoch(const char *member, const json_t *answer) {
    const char *sandbox = value_get_text(answer, "sandbox");
    int64_t epoch = value_get_int(answer, "epoch", 0);
    scoped_text char *grant = text_format("%s %s %lld", sandbox, member, (long long)epoch);
    if (json_object_get(sim.epochs, grant))
        return;
    if (epoch <= value_get_int(sim.epochs, sandbox, 0))
        sim_violation("%s got an epoch that is not above every earlier one", member);
    json_object_set_new(sim.epochs, grant, json_true());
    json_object_set_new(sim.epochs, sandbox, json_integer(epoch));
}

/* Only a partition's reader states a floor. */
void check_offer(const struct node *node, const json_t *args) {
    const json_t *record = value_get(args, "record");
    if (value_has_text(value_get(value_get(args, "refusal"), "error"), "name", "NoSandboxSlot"))
        check_full(node);
    const char *log = value_get_text(record, "log");
    long partition = strtol(strchr(log, ':') + 1, NULL, 10);
    bool control = strncmp(log, "control", strlen("control")) == 0;
    if (value_get_int(record, "floor", 0) && !node->readings[control][partition].assigned)
        sim_violation("%s went on with a partition that it had lost", node->id);
}

void check_verdict(enum script script, const json_t *args, const json_t *answer) {
    if (script == SCRIPT_HEARTBEAT)
        check_heartbeat(value_get_text(args, "worker"), answer);
    else if (script == SCRIPT_OFFER && value_has_text(answer, "verdict", "run"))
        check_epoch(value_get_text(args, "worker"), answer);
}

static bool is(const struct entry *entry, const char *status) {
    return value_has_text(entry->reply, "status", status);
}

static bool is_named(const struct entry *entry, const char *name) {
    return value_has_text(value_get(entry->reply, "error"), "name", name);
}

static bool uses_id(const struct entry *entry) {
    return !is(entry, "rejected") && !is(entry, "expired") && !is(entry, "unavailable") && !is(entry, "session_lost");
}

static bool is_excused(const struct entry *entry) {
    const struct planned *job = entry->job;
    if (job->forgotten || (job->session && job->session->forgotten && !is_named(entry, "ResultLost")))
        return true;
    if (is_named(entry, "ResultLost") || is(entry, "timeout"))
        return is(entry, "timeout") ? job->signal_lost : job->result_lost && job->finished;
    if (is_named(entry, "TooManyAttempts") && is(entry, "interrupted"))
        return job->kind == KIND_POISON || sim.other_deaths >= (has(POISON) ? 1 : MAX_ATTEMPTS);
    if (is_named(entry, "SandboxGone"))
        return has(SANDBOX_DEATHS) && (!job->session || job->session->harmed);
    if (is_named(entry, "SandboxUnreachable") && job->session && job->session->disordered && !sim.rollbacks &&
        sim.other_deaths + sim.drains) /* The reaper gave up a job that had lost both its owner and its record. */
        return true;
    if (is_named(entry, "SandboxUnreachable") || is_named(entry, "BackendUnavailable"))
        return has(HOST_LOSS) || (has(SANDBOX_DEATHS) && is(entry, "unavailable"));
    if (is_named(entry, "StateMismatch")) /* Its session waited in vain for a job whose record was deleted. */
        return job->session && job->session->disordered && !sim.rollbacks;
    if (is_named(entry, "StoreUnavailable") || is_named(entry, "CheckpointFailed"))
        return has(STORE_OUTAGE);
    return is_named(entry, "TooManyAttempts") || (is_named(entry, "NoSandboxSlot") && has(TIGHT)) ||
           (is_named(entry, "SessionIdle") && has(SHORT_IDLE)) || (is_named(entry, "RedisFull") && has(REDIS_FULL));
}

static void check_status(const struct entry *entry) {
    const struct planned *job = entry->job;
    const char *expected = job->kind == KIND_GARBAGE   ? NAMESPACE ".dead"
                           : job->kind == KIND_EXPIRED ? "expired"
                           : job->kind == KIND_BLOCKER ? "cancelled"
                           : job->kind == KIND_POISON  ? "interrupted"
                                                       : "ok";
    if (!is(entry, expected) && !is_excused(entry) && !(job->kind == KIND_POISON && is(entry, "ok") && job->kills))
        sim_violation("j%d is %s (%s) for no reason", job->number, value_get_text(entry->reply, "status"),
                      value_get(entry->reply, "error") ? value_get_text(value_get(entry->reply, "error"), "name")
                                                       : "no error");
}

static void check_state(const struct entry *entry, struct belief *belief) {
    const struct planned *job = entry->job;
    const json_t *value = value_get(entry->reply, "value"), *before = value_get(value, "before");
    const char *found = value_get_text(entry->reply, "session_state");
    bool restored = strcmp(found, "restored") == 0;
    if (restored || strcmp(found, "kept") == 0) {
        if (belief->gone || !json_equal(before, belief->state))
            sim_violation("j%d says %s, but did not find what the jobs before it left", job->number, found);
    } else if (json_array_size(before) || (strcmp(found, "new") == 0 && json_array_size(belief->state))) {
        sim_violation("j%d says %s, which hides what became of its session", job->number, found);
    } else if (strcmp(found, "restarted") == 0 && job->session->durable && belief->state && !belief->unsaved) {
        sim_violation("j%d found its durable session empty", job->number);
    }
    const char *sandbox = value_get_text(value_get(entry->reply, "ran_on"), "sandbox");
    bool may_be_whole = restored && has(SNAPSHOTS) && guest_named(sandbox)->from_snapshot;
    if (!may_be_whole && restored != (json_array_size(value_get(entry->reply, "lost")) > 0))
        sim_violation("j%d says %s, and its `lost` does not agree", job->number, found);
    bool saves = job->kind != KIND_HISTORY || !belief->state;
    bool failed = value_get(entry->reply, "checkpoint_error") || is_named(entry, "CheckpointFailed");
    *belief = (struct belief){.state = value_get(value, "after"),
                              .unsaved = failed || (belief->unsaved && !saves),
                              .busy_at_ms = job->ended_at_ms};
}

static void follow(const struct entry *entry, struct belief *belief) {
    const struct planned *job = entry->job;
    bool saved = job->session->durable && belief->state && !belief->unsaved;
    if (is(entry, "session_lost") && saved)
        sim_violation("j%d found its durable session lost", job->number);
    if (is_named(entry, "SessionIdle") &&
        entry->replied_at_ms - belief->busy_at_ms < sim.settings.defaults.idle_timeout_ms)
        sim_violation("j%d found its session reaped before its time", job->number);
    if (is(entry, "session_lost") || is(entry, "interrupted"))
        belief->gone = !saved;
    else if (job->kind == KIND_CLOSE && is(entry, "ok"))
        *belief = (struct belief){0};
    else if (value_get(entry->reply, "value"))
        check_state(entry, belief);
}

static void check_executions(const struct planned *job) {
    if (job->kind == KIND_FORK || job->kind == KIND_HISTORY || job->forgotten) /* The first two change nothing. */
        return;
    bool invisible = job->kind != KIND_TOOL && (!job->session || job->session->durable);
    int most = invisible ? MAX_ATTEMPTS : job->first_result || job->unaccounted ? 1 : 0;
    if (job->executions > most ||
        job->kills > MAX_ATTEMPTS * (1 + sim.rollbacks) + sim.other_deaths + sim.drains + has(HOST_LOSS))
        sim_violation("j%d ran %d times and killed %d workers", job->number, job->executions, job->kills);
    else if (job->executions > 1 && !has(SANDBOX_DEATHS) && !has(HOST_LOSS))
        sim_violation("j%d ran again, though its sandbox was there", job->number);
    if (job->big && !has(STORE_OUTAGE) &&
        redis_model_command("HSTRLEN " NAMESPACE ":job:j%d result", job->number)->integer > 1000)
        sim_violation("Redis holds all of j%d's large result", job->number);
}

/* A result that a worker made again from the guest's own differs in who ran it, and when. */
bool check_results_agree(const struct planned *job, const json_t *first, const json_t *second) {
    bool lost = value_has_text(value_get(first, "error"), "name", "ResultLost") ||
                value_has_text(value_get(second, "error"), "name", "ResultLost");
    return json_equal(first, second) || job->forgotten || !can_recover() ||
           (job->result_lost && (lost || json_equal(value_get(first, "value"), value_get(second, "value"))));
}

void check_replies(void) {
    struct belief beliefs[MAX_SESSIONS] = {0};
    for (size_t i = 0; i < sim.session_count; i++)
        beliefs[i].state = sim.sessions[i].forked_state;
    for (const struct entry *entry = sim.entries; entry < sim.entries + sim.entry_count; entry++) {
        struct planned *job = entry->job;
        if (!entry->reply && entry->deleted)
            continue;
        if (!entry->reply) {
            sim_violation("j%d got no result", job->number);
            return;
        }
        if (!can_recover())
            continue;
        if (job->kind == KIND_PROCESS) {
            concurrent_check(entry);
            continue;
        }
        check_status(entry);
        if (job->session && !job->first_result && is_named(entry, "ResultLost")) /* Its state is not known. */
            job->session->disordered = true;
        if (job->first_result && uses_id(entry) && !check_results_agree(job, job->first_result, entry->reply))
            sim_violation("a repeat of j%d got another result", job->number);
        if (job->session && !job->first_result && !has(SCATTERED) && !job->session->disordered)
            follow(entry, &beliefs[job->session - sim.sessions]);
        if (uses_id(entry))
            job->first_result = entry->reply;
    }
    for (size_t i = 0; i < sim.job_count && can_recover(); i++)
        check_executions(&sim.jobs[i]);
}

static const char *leftover(void) {
    if (sim.fleet_replaced) /* The old sandboxes are left to their guests' own timers. */
        return NULL;
    for (const struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++) {
        bool pooled = !guest->epoch && guest->link && link_is_live(guest->link);
        bool needs_sweep = !guest->count || sim.rollbacks;
        if (guest->alive && guest->creator && !pooled && !(has(NO_SWEEP) && needs_sweep))
            return guest->ref.id;
    }
    for (int partition = 0; partition < PARTITIONS; partition++)
        if (sim.logs[0][partition].losses || sim.rollbacks) /* Stray pins stay for days, or until the next job. */
            redis_model_command("DEL " NAMESPACE ":pins:jobs:%d " NAMESPACE ":pins:control:%d", partition, partition);
    const redisReply *keys = redis_model_command(
        "EVAL %s 0", "for _, key in ipairs(redis.call('KEYS', '*')) do "
                     "local kind = key:match(':([%a-]+)') "
                     "if kind == 'sessions' then for _, name in ipairs(redis.call('ZRANGE', key, 0, -1)) do "
                     "if redis.call('EXISTS', '" NAMESPACE ":' .. name) == 0 then return name end end "
                     "elseif redis.call('PTTL', key) < 0 and not ('fleet leases members spares progress "
                     "answered answered-until'):find(kind, 1, true) then return key end end");
    return keys->type == REDIS_REPLY_STRING ? keys->str : NULL;
}

bool check_is_clean(bool complain) {
    const char *left = leftover();
    if (left && complain)
        sim_violation("%s was left behind", left);
    return !left;
}
