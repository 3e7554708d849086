/* A Redis that goes back in time, and what docs/using/guarantees.md does not promise when it does.
 *
 * From the moment when the replica stalls until the last worker has left the old primary, every write is lost. What
 * only such a write recorded is excused: a verdict that no guest saw, a signal, and all that a sandbox knew if it then
 * ends before its journal is read. Everything else must pass the usual checks. */
#include <stdio.h>
#include <string.h>

#include "tests/simulation/sim.h"

#define LONGEST_SPLIT_MS (LEASE_MS * 9 / 10)

static void excuse_session(struct session *session, bool may_be_lost) {
    if (!session)
        return;
    session->disordered = true;
    session->forgotten |= may_be_lost;
    for (struct session *other = sim.sessions; other < sim.sessions + sim.session_count; other++)
        if (other->fork && other->fork->session == session)
            excuse_session(other, may_be_lost);
}

static void excuse_job(struct planned *job, bool with_sandbox) {
    job->forgotten = true;
    excuse_session(job->session, with_sandbox);
}

static void excuse_guest(const struct guest *guest) {
    size_t index;
    const json_t *entry;
    json_array_foreach (guest->journal, index, entry)
        excuse_job(&sim.jobs[value_get_int(entry, "job", 0)], true);
    if (guest->claimed_for)
        excuse_job(guest->claimed_for, true);
}

void rollback_note_death(struct guest *guest) {
    if (sim.losing_writes || guest->unchecked)
        excuse_guest(guest);
}

void rollback_note_start(struct guest *guest) {
    if (guest->order_lost)
        excuse_guest(guest);
}

static struct planned *job_named(const char *id) {
    return &sim.jobs[strtol(id + 1, NULL, 10)];
}

static void note_lost_orders(const json_t *answer) {
    size_t index;
    const json_t *ref;
    json_array_foreach (value_get(answer, "destroy"), index, ref) {
        scoped_json json_t *decoded = json_loads(json_string_value(ref), 0, NULL);
        struct guest *guest = guest_named(value_get_text(decoded, "id"));
        guest->order_lost = true;
        excuse_guest(guest);
    }
}

void rollback_note_verdict(enum script script, const json_t *args, const json_t *answer, const json_t *result) {
    const char *fleet_id = value_get_text(answer, "fleet");
    if (fleet_id && !*sim.fleet_id)
        (void)snprintf(sim.fleet_id, sizeof sim.fleet_id, "%s", fleet_id);
    sim.fleet_replaced |= fleet_id && strcmp(fleet_id, sim.fleet_id) != 0;
    if (value_has_text(answer, "verdict", "run"))
        guest_named(value_get_text(answer, "sandbox"))->claimed_for = job_named(value_get_text(args, "id"));
    if (script == SCRIPT_FINISH &&
        (value_has_text(answer, "verdict", "result") || value_has_text(answer, "verdict", "refused")))
        job_named(value_get_text(args, "id"))->finished = true;
    if (script == SCRIPT_HEARTBEAT && sim.rollbacks)
        sim.site_heard[site_number(json_string_value(json_array_get(value_get(args, "sites"), 0)))] = true;
    if (!sim.losing_writes) {
        if (script == SCRIPT_RECOVER && value_has_text(answer, "verdict", "checked"))
            guest_named(value_get_text(args, "sandbox"))->unchecked = false;
        return;
    }
    note_lost_orders(answer);
    struct planned *ended = script == SCRIPT_FINISH ? job_named(value_get_text(args, "id")) : NULL;
    if (ended && ended->result_lost && ended->into && sim.on_old_primary) /* Its note comes after the survey. */
        ended->into->disordered = true;
    bool given_up = script == SCRIPT_FINISH && !value_get_flag(args, "uses_id") && !value_get_flag(args, "detach");
    if (script == SCRIPT_CONTROL)
        job_named(value_get_text(args, "target"))->signal_lost = true;
    else if (given_up ||
             (script == SCRIPT_OFFER && result && !value_get(result, "value") && !value_get(result, "stored")))
        excuse_job(job_named(value_get_text(args, "id")), false);
}

/* An emptied Redis waits only so long for workers that it does not know. */
static void excuse_silent_sites(void *unused) {
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++)
        if (!sim.site_heard[guest->site])
            excuse_guest(guest);
}

static void stall(void *unused);

static void end_split(void *unused) {
    sim.losing_writes = false;
    sim.on_old_primary = NULL;
    sim.dead_members = sim_keep(json_object());
    if (!has(DATA_LOSS) && sim.rollbacks < 3 && sim_chance(40))
        sim_after(sim_between(0, 1500), NULL, stall, NULL);
}

static struct node *pick_node(void) {
    struct node *node = &sim.nodes[sim_between(0, (int64_t)sim.node_count - 1)];
    return node->dead || node->draining || node->frozen_until_ms > sim.now_ms ? NULL : node;
}

static void fail_over(void *unused) {
    if (sim.over)
        return;
    sim_trace("Redis goes back in time");
    sim.rollbacks++;
    sim.dead_members = sim_keep(json_object());
    redis_model_roll_back();
    for (struct guest *guest = sim.guests; guest < sim.guests + sim.guest_count; guest++)
        guest->unchecked = true;
    struct node *victim = has(CRASHES) && sim_chance(60) ? pick_node() : NULL;
    if (victim) { /* It was on the primary's machine. */
        sim.other_deaths++;
        node_crash(victim);
    }
    int64_t down_until_ms = sim.now_ms + sim_between(60, 300);
    sim.redis_down_until_ms = down_until_ms > sim.redis_down_until_ms ? down_until_ms : sim.redis_down_until_ms;
    for (struct node *node = sim.nodes; has(DATA_LOSS) && node < sim.nodes + sim.node_count; node++)
        if (node->redis_cut_until_ms < down_until_ms && sim_chance(50)) /* It is slow to reconnect. */
            node->redis_cut_until_ms = down_until_ms + LEASE_MS * 2 / 5;
    if (has(DATA_LOSS))
        sim_after(down_until_ms - sim.now_ms + LEASE_MS / 2, NULL, excuse_silent_sites, NULL);
    sim.on_old_primary = !has(DATA_LOSS) && has(TWO_PRIMARIES) ? pick_node() : NULL;
    if (!sim.on_old_primary) {
        end_split(NULL);
        return;
    }
    sim_trace("%s stays with the old primary", sim.on_old_primary->id);
    sim_after(sim_between(LONGEST_SPLIT_MS / 3, LONGEST_SPLIT_MS), NULL, end_split, NULL);
}

static void stall(void *unused) {
    if (sim.over)
        return;
    sim_trace("replication stalls");
    redis_model_snapshot();
    sim.losing_writes = true;
    sim_after(sim_between(0, sim_chance(50) ? 500 : 2000), NULL, fail_over, NULL);
}

void rollback_plan(void) {
    if (has(DATA_LOSS)) { /* No snapshot was ever made. */
        sim.losing_writes = true;
        sim_after(sim_between(300, BUSY_MS), NULL, fail_over, NULL);
    } else if (has(ROLLBACK)) {
        sim_after(sim_between(100, BUSY_MS / 2), NULL, stall, NULL);
    }
}
