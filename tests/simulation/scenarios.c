/* Fixed schedules, each with a fleet and a load of its own, that show how well work is placed and shared. A
 * scenario is chosen by naming its trait. */
#include <string.h>

#include "tests/simulation/sim.h"

#define JOB_MS 4000
#define ROUNDS 8
#define SLOTS 2
#define START_MS 1500 /* The workers have joined by then. */
#define RARE_IMAGE "rare"

static int64_t started_at_ms(const struct planned *job) {
    return job->ended_at_ms - job->duration_ms;
}

static void start_workers(int count) {
    sim.settings.concurrency = SLOTS;
    sim.settings.lease_ms = 5000;
    sim.settings.sweep_interval_ms = 10000;
    for (int i = 0; i < count; i++)
        node_start(sim_keep(value_pack("[o]", json_sprintf("site%d", i % SITES))));
}

static struct planned *send_cell(const char *user, int64_t at_ms, int partition) {
    return workload_send(KIND_CELL, value_pack("{ssss}", "code", "work()", "user", user), JOB_MS, at_ms, partition);
}

static int64_t redis_commands(void) {
    const char *stats = redis_model_command("INFO stats")->str;
    return strtoll(strchr(strstr(stats, "total_commands_processed"), ':') + 1, NULL, 10);
}

/* Nine jobs in ten are on one partition. */
static void plan_skewed(void) {
    start_workers(sim.scale);
    for (int i = 0; i < sim.scale * SLOTS * ROUNDS; i++)
        send_cell("ann", START_MS, sim_chance(90) ? 0 : (int)sim_between(1, PARTITIONS - 1));
    sim.redis_commands = -redis_commands();
}

/* From when Kafka could have given every slot a job, until the last job starts. */
static void check_skewed(void) {
    sim.redis_commands += redis_commands();
    int64_t from_ms = sim.began_at_ms + START_MS + JOB_MS, to_ms = 0, busy_ms = 0;
    for (size_t i = 0; i < sim.job_count; i++)
        to_ms = started_at_ms(&sim.jobs[i]) > to_ms ? started_at_ms(&sim.jobs[i]) : to_ms;
    for (const struct planned *job = sim.jobs; job < sim.jobs + sim.job_count; job++) {
        int64_t first_ms = started_at_ms(job) > from_ms ? started_at_ms(job) : from_ms;
        int64_t last_ms = job->ended_at_ms < to_ms ? job->ended_at_ms : to_ms;
        busy_ms += last_ms > first_ms ? last_ms - first_ms : 0;
    }
    sim.busy_share = (double)busy_ms / (double)((to_ms - from_ms) * sim.scale * SLOTS);
    if (sim.busy_share < 0.9)
        sim_violation("the slots were only %.0f%% busy", sim.busy_share * 100);
    if (sim.records_mailed > sim.job_count)
        sim_violation("%zu jobs crossed Redis %zu times", sim.job_count, sim.records_mailed);
}

static void plan_flood(void) {
    start_workers(3);
    for (int i = 0; i < 3 * SLOTS * ROUNDS; i++)
        send_cell("heavy", START_MS, 0);
    send_cell("light", START_MS + JOB_MS, 0);
}

static void check_flood(void) {
    int64_t waited_ms = started_at_ms(&sim.jobs[sim.job_count - 1]) - sim.began_at_ms - START_MS - JOB_MS;
    if (waited_ms > JOB_MS + 1000)
        sim_violation("the light user waited %lld ms", (long long)waited_ms);
}

static void plan_capped(void) {
    start_workers(3);
    sim.settings.user_concurrency = 2;
    for (int i = 0; i < 18; i++)
        send_cell("ann", START_MS, i % PARTITIONS);
}

static void check_capped(void) {
    for (const struct planned *job = sim.jobs; job < sim.jobs + sim.job_count; job++) {
        int running = 0;
        for (const struct planned *other = sim.jobs; other < sim.jobs + sim.job_count; other++)
            running += started_at_ms(other) <= started_at_ms(job) && other->ended_at_ms > started_at_ms(job);
        if (running > sim.settings.user_concurrency)
            sim_violation("a user ran %d jobs at once", running);
    }
}

/* Every slot is taken by a job whose tool is answered only when one more job has run. */
static void plan_nested(void) {
    start_workers(1);
    sim.settings.user_concurrency = sim.seed % 2 * SLOTS;
    for (int i = 0; i < SLOTS; i++) {
        struct planned *outer =
            workload_send(KIND_TOOL, value_pack("{sss[s]}", "code", "work()", "tools", "ask"), 0, START_MS, 0);
        outer->signalled = true;
        workload_send(KIND_CELL, value_pack("{ss}", "code", "work()"), 0, START_MS + 1000, 0)->unblocks = outer;
    }
}

static void plan_rare_image(void) {
    start_workers(20);
    text_list_add(&sim.settings.allowed_images, RARE_IMAGE, strlen(RARE_IMAGE));
    json_array_append_new(sim.nodes[sim.seed % 20].images, json_string(RARE_IMAGE));
    workload_send(KIND_CELL, value_pack("{sss{ss}}", "code", "work()", "sandbox", "image", RARE_IMAGE), 0, START_MS, 0);
}

/* Of very many workers only a few are asked at a time, but those that have the image are among them. */
static void check_rare_image(void) {
    if (!value_has_text(value_get(sim.entries[0].reply, "ran_on"), "worker", sim.nodes[sim.seed % 20].id))
        sim_violation("the job ran on a worker that had to pull its image");
}

static void silence_one(void *unused) {
    struct node *node = &sim.nodes[sim.nodes[0].readings[0][0].assigned];
    node->troubled = true;
    node->redis_cut_until_ms = sim.now_ms + 3600000;
}

/* A worker loses Redis for good, with its vacancy still there. Kafka sees nothing of that, and does not rebalance. */
static void plan_silent(void) {
    start_workers(2);
    sim_after(START_MS, NULL, silence_one, NULL);
    for (int i = 0; i < 2 * SLOTS; i++)
        send_cell("ann", START_MS, 0);
}

static const struct scenario {
    enum trait trait;
    void (*plan)(void), (*check)(void);
} scenarios[] = {
    {SKEWED, plan_skewed, check_skewed},
    {FLOOD, plan_flood, check_flood},
    {CAPPED, plan_capped, check_capped},
    {NESTED, plan_nested, NULL},
    {RARE_IMAGES, plan_rare_image, check_rare_image},
    {SILENT, plan_silent, NULL},
};

static const struct scenario *chosen(void) {
    for (size_t i = 0; i < COUNT_OF(scenarios); i++)
        if (has(scenarios[i].trait))
            return &scenarios[i];
    return NULL;
}

bool scenario_plan(void) {
    if (chosen())
        chosen()->plan();
    return chosen();
}

void scenario_check(void) {
    if (chosen() && chosen()->check && !sim.violation[0])
        chosen()->check();
}
