/* Concurrent jobs, under the trait of that name: writes to a spawned program, the guest's part in them, and what their
 * callers are promised. */
#include <string.h>

#include "tests/simulation/sim.h"

struct write {
    struct link *link;
    struct planned *job;
    const struct run_hooks *hooks;
    void *arg;
    const bool *closed;
};

/* A burst goes to one partition, as its session's key would send it. */
void concurrent_plan(void) {
    for (size_t i = 0, sessions = sim.session_count; i < sessions; i++) {
        for (int64_t at_ms = sim_between(0, BUSY_MS); at_ms < 2 * BUSY_MS; at_ms += sim_between(200, BUSY_MS)) {
            for (int64_t count = sim_between(1, 3); count; count--) {
                json_t *fields = value_pack("{sssssssssi}", "op", "process", "session", sim.sessions[i].name, "process",
                                            "cat", "stdin", "x", "wait_s", 1);
                workload_send(KIND_PROCESS, fields, sim_chance(30) ? sim_between(200, 1000) : 0, at_ms,
                              (int)i % PARTITIONS)
                    ->beside = &sim.sessions[i];
            }
        }
    }
}

static bool reaches_guest(const struct write *write) {
    const struct guest *guest = write->link->guest;
    if (!guest->alive || !site_answers(guest->site))
        link_break(write->link, site_answers(guest->site) ? ERROR_GONE : ERROR_TRANSIENT);
    return !write->link->broken;
}

static void tell_acted(void *arg) {
    const struct write *write = arg;
    if (!*write->closed && reaches_guest(write))
        write->hooks->acted(write->arg);
}

static void tell_finished(void *arg) {
    const struct write *write = arg;
    scoped_json json_t *result = value_pack("{sss{sI}}", "status", "ok", "value", "at", (json_int_t)sim.now_ms);
    if (!*write->closed && reaches_guest(write))
        write->hooks->finished(write->arg, result);
}

void concurrent_write(struct guest *guest, struct planned *job) {
    if (job->written_in == guest)
        return;
    if (job->written_in)
        sim_violation("j%d took effect in two sandboxes", job->number);
    if (job->number < guest->last_write)
        sim_violation("j%d was overtaken by j%d", job->number, guest->last_write);
    job->written_in = guest;
    guest->last_write = job->number;
}

static void receive(void *arg) {
    struct write *write = arg;
    struct planned *job = write->job;
    struct guest *guest = write->link->guest;
    if (!reaches_guest(write))
        return;
    concurrent_write(guest, job);
    int64_t latency_ms = sim_latency_ms();
    if (job->duration_ms)
        sim_after(latency_ms, write->link->node, tell_acted, write);
    sim_after(latency_ms + job->duration_ms, write->link->node, tell_finished, write);
}

void concurrent_start(struct link *link, struct planned *job, const struct run_hooks *hooks, void *arg,
                      const bool *closed) {
    struct write *write = sim_allocate(sizeof *write);
    *write = (struct write){link, job, hooks, arg, closed};
    sim_after(2, NULL, receive, write);
}

void concurrent_check(const struct entry *entry) {
    const struct planned *job = entry->job;
    const char *status = value_get_text(entry->reply, "status");
    if (strcmp(status, "interrupted") != 0 && (strcmp(status, "ok") == 0) != (job->written_in != NULL))
        sim_violation("j%d is %s, and had %s", job->number, status, job->written_in ? "its effect" : "no effect");
}
