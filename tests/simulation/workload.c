/* The callers: what they send, and when. */
#include <stdio.h>
#include <string.h>

#include "tests/simulation/sim.h"

struct sending {
    struct planned *job;
    int partition;
};

static void send_now(void *arg) {
    const struct sending *sending = arg;
    sim.unsent--;
    if (!sim.over)
        kafka_append(sending->job, sending->partition);
}

static void send_later(struct planned *job, int64_t delay_ms, int partition) {
    struct sending *sending = sim_allocate(sizeof *sending);
    *sending = (struct sending){job, partition};
    sim.unsent++;
    sim_after(delay_ms, NULL, send_now, sending);
}

static int partition_for(const struct session *session) {
    return session && !has(SCATTERED) ? (int)(session - sim.sessions) / 2 % PARTITIONS
                                      : (int)sim_between(0, PARTITIONS - 1);
}

/* Takes fields. */
static struct planned *plan(enum kind kind, struct session *session, json_t *fields) {
    struct planned *job = &sim.jobs[sim.job_count];
    *job = (struct planned){.number = (int)sim.job_count++,
                            .kind = kind,
                            .session = session,
                            .duration_ms = sim_chance(25) ? sim_between(200, 2000) : sim_between(0, 30),
                            .big = sim_chance(10)};
    json_object_set_new(fields, "id", json_sprintf("j%d", job->number));
    if (session)
        json_object_set_new(fields, "session", json_string(session->name));
    if (session && session->durable && kind != KIND_CLOSE)
        json_object_set_new(fields, "sandbox", value_pack("{sb}", "durable", true));
    scoped_text char *text = json_dumps(fields, JSON_COMPACT);
    json_decref(fields);
    job->text = memcpy(sim_allocate(strlen(text) + 1), text, strlen(text) + 1);
    return job;
}

static struct planned *plan_cell(enum kind kind, struct session *session) {
    json_t *fields = value_pack("{ss}", "code", "work()");
    if (session && sim_chance(25))
        json_object_set_new(fields, "if_lost", json_string("restart"));
    if (kind == KIND_TOOL)
        json_object_set_new(fields, "tools", value_pack("[s]", "ask"));
    if (kind == KIND_EXPIRED)
        json_object_set_new(fields, "expires_at", json_string("2001-01-01T00:00:00Z"));
    return plan(kind, session, fields);
}

struct planned *workload_send(enum kind kind, json_t *fields, int64_t duration_ms, int64_t at_ms, int partition) {
    struct planned *job = plan(kind, NULL, fields);
    job->duration_ms = duration_ms;
    send_later(job, at_ms, partition);
    return job;
}

static void send_signal(struct planned *target, int64_t delay_ms) {
    json_t *fields = target->kind == KIND_TOOL ? value_pack("{sssssi}", "op", "tool_result", "call", "1", "value", 1)
                                               : value_pack("{ss}", "op", "cancel");
    json_object_set_new(fields, "target", json_sprintf("j%d", target->number));
    target->signalled = true;
    send_later(plan(KIND_CONTROL, NULL, fields), delay_ms, partition_for(NULL));
}

static struct session *session_open(bool durable) {
    struct session *session = &sim.sessions[sim.session_count];
    (void)snprintf(session->name, sizeof session->name, "s%d", (int)sim.session_count++);
    session->durable = durable;
    return session;
}

static void plan_blocker(struct session *session, int64_t at_ms) {
    struct planned *blocker = plan_cell(KIND_BLOCKER, session);
    int partition = partition_for(session);
    send_later(blocker, at_ms, partition);
    if (has(TIGHT) || has(CAPS) || sim_chance(50)) {
        send_signal(blocker, at_ms + sim_between(-300, 1000));
        return;
    }
    /* A slow session must not hold up a job that is behind it in the partition. */
    for (int64_t i = session ? sim_between(0, 4) : 0; i > 0; i--)
        send_later(plan_cell(KIND_CELL, session), at_ms, partition);
    struct planned *witness = plan_cell(KIND_CELL, NULL);
    witness->unblocks = blocker;
    send_later(witness, at_ms, partition);
}

/* Nor must one user's flood hold up another user's job. */
static void plan_flood(int64_t at_ms) {
    int partition = partition_for(NULL);
    struct planned *witness = plan_cell(KIND_CELL, NULL);
    for (int i = 0; i < 16; i++) {
        struct planned *job = plan(KIND_BLOCKER, NULL, value_pack("{ssss}", "code", "work()", "user", "heavy"));
        job->flood = witness->unblocks;
        witness->unblocks = job;
        send_later(job, at_ms, partition);
    }
    send_later(witness, at_ms, partition);
}

static struct planned *plan_any(struct session *session) {
    int64_t roll = sim_between(0, 99);
    if (roll < 10 && has(SIGNALS)) {
        struct planned *job = plan_cell(KIND_TOOL, session);
        if (sim_chance(30))
            send_signal(job, 0);
        return job;
    }
    if (roll >= 10 && roll < 22 && session)
        return roll < 15   ? plan(KIND_CLOSE, session, value_pack("{ss}", "op", "close"))
               : roll < 19 ? plan(KIND_RESET, session, value_pack("{ss}", "op", "reset"))
                           : plan(KIND_HISTORY, session, value_pack("{ss}", "op", "history"));
    if (roll >= 22 && roll < 32 && session && has(DURABLE) && sim.session_count < MAX_SESSIONS) {
        struct session *into = session_open(session->durable);
        into->fork = plan(KIND_FORK, session, value_pack("{sss[s]}", "op", "fork", "into", into->name));
        into->fork->into = into;
        return into->fork;
    }
    if (roll == 32) {
        struct planned *job = plan(KIND_GARBAGE, NULL, json_object());
        job->text[0] = '?';
        return job;
    }
    return plan_cell(roll == 33 ? KIND_EXPIRED : KIND_CELL, session);
}

void workload_plan(void) {
    int64_t sessions = sim_between(1, 4), count = sim_between(5, 14), at_ms = 0;
    for (int64_t i = 0; i < sessions; i++)
        session_open(has(DURABLE) && sim_chance(60));
    if (has(CROWDED))
        plan_flood(sim_between(0, BUSY_MS));
    int64_t poison_at = has(POISON) ? sim_between(0, count - 1) : -1;
    for (int64_t i = 0; i < count; i++) {
        at_ms += sim_chance(40) ? 0 : sim_between(0, BUSY_MS * 3 / count);
        struct session *session = sim_chance(85) ? &sim.sessions[sim_between(0, sessions - 1)] : NULL;
        if (i != poison_at && has(SIGNALS) && sim_chance(15)) {
            plan_blocker(session, at_ms);
            continue;
        }
        struct planned *job = i == poison_at ? plan_cell(KIND_POISON, session) : plan_any(session);
        send_later(job, at_ms, partition_for(job->session));
        if (has(REPEATS) && sim_chance(30))
            send_later(job, at_ms + sim_between(0, 1000), partition_for(job->session));
    }
}

void workload_replied(struct entry *entry) {
    struct planned *job = entry->job;
    for (struct planned *blocker = job->unblocks; blocker; blocker = blocker->flood)
        send_signal(blocker, 0);
    if (job->into && !job->signalled && value_has_text(entry->reply, "status", "ok")) {
        job->signalled = true;
        job->into->forked_state = value_get(value_get(entry->reply, "value"), "after");
        for (int i = 0; i < 2; i++)
            send_later(plan_cell(KIND_CELL, job->into), sim_between(0, 200), partition_for(job->into));
    }
}

void workload_saw_call(struct planned *job) {
    if (!job->signalled)
        send_signal(job, sim_between(0, 500));
}
