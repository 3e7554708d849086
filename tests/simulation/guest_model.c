/* run.h, and behind it the guest's rules for epochs and counts (docs/internals/guest.md). */
#include <string.h>

#include "tests/simulation/sim.h"

#define BLOCKED_TIMEOUT_MS 30000
#define BIG_BYTES 20000

struct run {
    struct run_order order;
    struct planned *job;
    const struct run_hooks *hooks;
    void *arg;
    bool closed, finished;
    json_t *result, *note;
};

struct deadline {
    struct guest *guest;
    int64_t count;
};

static void tell_finished(void *arg) {
    struct run *run = arg;
    if (run->closed || run->finished)
        return;
    run->finished = true;
    scoped_json json_t *result = json_deep_copy(run->result);
    run->hooks->finished(run->arg, result);
}

static void send_result(struct guest *guest) {
    struct run *run = guest->link && link_is_live(guest->link) ? guest->link->run : NULL;
    if (!run || run->order.count != guest->count)
        return;
    run->result = guest->result;
    sim_after(sim_latency_ms(), guest->link->node, tell_finished, run);
}

static void end_job(struct guest *guest, const char *status) {
    static char filler[BIG_BYTES];
    if (!guest->running || !guest->alive)
        return;
    guest->running = false;
    guest->job->ended_at_ms = sim.now_ms;
    memset(filler, 'x', sizeof filler);
    guest->result = sim_keep(value_pack("{sss{sisOsO}ss%}", "status", status, "value", "job", guest->job->number,
                                        "before", guest->before, "after", guest->state, "stdout", filler,
                                        guest->job->big ? sizeof filler : 0));
    send_result(guest);
}

static void on_deadline(void *arg) {
    const struct deadline *deadline = arg;
    struct guest *guest = deadline->guest;
    bool blocks = guest->job->kind == KIND_BLOCKER || guest->job->kind == KIND_TOOL;
    if (guest->count == deadline->count)
        end_job(guest, blocks ? "timeout" : "ok");
}

static void execute(struct guest *guest, struct planned *job) {
    size_t index;
    const json_t *number;
    json_array_foreach (guest->state, index, number)
        if (json_integer_value(number) == job->number)
            sim_violation("j%d took effect twice in one session's state", job->number);
    job->executions++;
    guest->state = sim_keep(job->kind == KIND_RESET ? json_array() : json_copy(guest->state));
    if (job->kind == KIND_PROCESS) /* It has resumed a session from its snapshot. */
        concurrent_write(guest, job);
    else if (job->kind != KIND_RESET && job->kind != KIND_HISTORY && job->kind != KIND_FORK)
        json_array_append_new(guest->state, json_integer(job->number));
    struct deadline *deadline = sim_allocate(sizeof *deadline);
    *deadline = (struct deadline){guest, guest->count};
    bool blocks = job->kind == KIND_BLOCKER || job->kind == KIND_TOOL;
    sim_after(blocks ? BLOCKED_TIMEOUT_MS : job->duration_ms, NULL, on_deadline, deadline);
}

static void tell_call(void *arg) {
    struct run *run = arg;
    if (run->closed || run->finished || sim.over)
        return;
    scoped_json json_t *event = value_pack("{sssiss}", "type", "tool_call", "seq", 1, "call", "1");
    sim_after(1000, run->order.link->node, tell_call, run);
    run->hooks->event(run->arg, event);
}

static void tell_mismatch(void *arg) {
    struct run *run = arg;
    if (!run->closed)
        run->hooks->failed(run->arg, sim_error(ERROR_STALE));
}

static void receive_run(void *arg) {
    struct run *run = arg;
    struct link *link = run->order.link;
    struct guest *guest = link->guest;
    if (link->broken || !guest->alive || guest->link != link)
        return;
    if (run->order.epoch < guest->epoch || run->order.era < guest->era) {
        link_break(link, ERROR_STALE);
        return;
    }
    guest->epoch = run->order.epoch;
    bool fresh = run->order.count == guest->count + 1 && !guest->running;
    if (!fresh && (run->order.count != guest->count || guest->job != run->job || guest->acknowledged)) {
        sim_trace("%s refuses j%d at count %lld", guest->ref.id, run->job->number, (long long)run->order.count);
        sim_after(sim_latency_ms(), link->node, tell_mismatch, run);
        return;
    }
    link->run = run;
    if (fresh) {
        sim_trace("%s starts j%d for %s", guest->ref.id, run->job->number, link->node->id);
        guest->count++;
        guest->job = run->job;
        guest->running = true;
        guest->acknowledged = false;
        guest->before = guest->state;
        if (!run->order.cancelled)
            execute(guest, run->job);
    }
    journal_note_run(guest, run->order.notes, fresh);
    rollback_note_start(guest);
    if (!guest->running)
        send_result(guest);
    else if (run->order.cancelled)
        end_job(guest, "cancelled");
    else if (run->job->kind == KIND_TOOL)
        sim_after(sim_latency_ms(), link->node, tell_call, run);
}

struct run *run_start(struct runner *runner, const struct run_order *order, const struct run_hooks *hooks, void *arg) {
    struct run *run = sim_allocate(sizeof *run);
    *run = (struct run){
        .order = *order, .job = &sim.jobs[strtol(order->job->id + 1, NULL, 10)], .hooks = hooks, .arg = arg};
    if (order->concurrent) {
        concurrent_start(order->link, run->job, hooks, arg, &run->closed);
        return run;
    }
    sim_keep(json_incref(order->notes));
    sim_after(2, NULL, receive_run, run);
    if (run->job->kind == KIND_POISON) {
        run->job->kills++;
        sim_after(3, NULL, node_crash, order->link->node);
    }
    return run;
}

static bool is_current(const struct run *run) {
    const struct link *link = run->order.link;
    return link->run == run && link->guest->link == link && !link->broken && link->guest->count == run->order.count;
}

static void receive_cancel(void *run) {
    if (is_current(run))
        end_job(((struct run *)run)->order.link->guest, "cancelled");
}

static void receive_answer(void *run) {
    if (is_current(run))
        end_job(((struct run *)run)->order.link->guest, "ok");
}

void run_cancel(struct run *run) {
    sim_after(2, NULL, receive_cancel, run);
}

void run_answer(struct run *run, const json_t *body) {
    sim_after(2, NULL, receive_answer, run);
}

/* A worker that dies takes with it an acknowledgement that it still holds. */
static void receive_acknowledgement(void *arg) {
    const struct run *run = arg;
    struct guest *guest = run->order.link->guest;
    if (!is_current(run) || run->order.link->node->dead || (has(LOST_ACKS) && sim_chance(50)))
        return;
    guest->acknowledged = run->order.era >= guest->era;
    journal_note_ending(guest, run->note);
}

void run_acknowledge(struct run *run, json_t *note) {
    run->note = sim_keep(note);
    sim_after(2, NULL, receive_acknowledgement, run); /* Before the next job. */
}

void run_close(struct run *run) {
    run->closed = true;
}

const json_t *run_live(const struct run *run) {
    return NULL;
}
