/* Usage: simulation [-v] FIRST_SEED COUNT [TRAIT...]
 * Exits 1 at the first schedule that breaks a promise. Named traits replace those that each seed would pick.
 * `simulation scale` runs the trait `skewed` on a few workers and on many, and compares them. */
#include <stdio.h>
#include <string.h>
#include <sys/time.h>

#include "common/base/log.h"
#include "tests/simulation/sim.h"

#define EPOCH_MS 1700000000000
#define SETTLE_LIMIT_MS 300000 /* Jobs whose cancels Redis has lost time out one after another. */
#define CLEAN_LIMIT_MS 25000
#define FEW_WORKERS 12
#define MAX_GROWTH 1.1      /* Of Redis's work for a job, from a few workers to many. */
#define SCHEDULE_LIMIT_S 60 /* Of processor time: a loop in which simulated time stands still would never end. */

static const char *const trait_names[TRAIT_COUNT] = {
    "crashes",       "freezes",    "cuts",       "drains",        "rebalances",     "redis_outage", "redis_full",
    "data_loss",     "expiry",     "lost_mail",  "engine_outage", "sandbox_deaths", "host_loss",    "host_drain",
    "store_outage",  "recreation", "truncation", "gaps",          "no_sweep",       "pool",         "tight",
    "short_idle",    "repeats",    "signals",    "poison",        "durable",        "scattered",    "unhealthy",
    "low_memory",    "caps",       "rollback",   "two_primaries", "slow_listing",   "lost_acks",    "old_guests",
    "short_journal", "forgery",    "skewed",     "flood",         "capped",         "nested",       "rare_images",
    "silent",        "crowded",    "concurrent", "snapshots"};

static void drop(enum trait trait) {
    sim.traits &= ~((uint64_t)1 << trait);
}

static void pick_traits(void) {
    for (enum trait trait = 0; trait < SKEWED; trait++) {
        bool common = trait <= REBALANCES || trait == REPEATS || trait == SIGNALS || trait == DURABLE ||
                      trait == POOL || trait == ROLLBACK;
        sim.traits |= (uint64_t)sim_chance(common ? 35 : 10) << trait;
    }
    if (has(RECREATION) || has(TRUNCATION) || has(REDIS_FULL) || has(HOST_DRAIN) || has(EXPIRY))
        drop(ROLLBACK);
    if (has(SHORT_JOURNAL)) { /* A job that it has dropped runs again if it is repeated, or is in another partition. */
        drop(REPEATS);
        drop(SCATTERED);
    }
    if (has(EXPIRY)) /* A repeat may then run again. */
        drop(REPEATS);
    /* A lost record's job can neither unblock nor answer another, and one that is read again needs its result. */
    if (has(SIGNALS) || has(EXPIRY) || has(DATA_LOSS)) {
        drop(RECREATION);
        drop(TRUNCATION);
    }
    if (has(DATA_LOSS))
        drop(REDIS_FULL);
    /* A host's sessions are saved only if its last worker gets to the end of its drain. */
    for (enum trait trait = 0; trait <= STORE_OUTAGE; trait++)
        if (has(trait) && trait != HOST_DRAIN && trait != REBALANCES && trait != LOST_MAIL)
            drop(HOST_DRAIN);
    if (has(HOST_DRAIN))
        drop(POISON);
}

static void configure(struct settings *settings) {
    settings_init(settings);
    text_list_free(&settings->namespaces);
    text_list_add(&settings->namespaces, NAMESPACE, strlen(NAMESPACE));
    settings->lease_ms = LEASE_MS;
    settings->defaults.timeout_ms = 30000;
    settings->guest_grace_ms = 2000;
    settings->sweep_interval_ms = 1000;
    settings->unreachable_timeout_ms = has(HOST_LOSS) ? 1500 : 20000;
    settings->pool_size = has(POOL) ? sim_between(1, 2) : 0;
    settings->user_concurrency = has(CAPS) ? sim_between(1, 3) : 0;
    if (has(SHORT_IDLE))
        settings->defaults.idle_timeout_ms = sim_between(200, 1200);
    if (has(TIGHT)) {
        settings->concurrency = sim_between(1, 2);
        settings->max_sandboxes = sim_between(1, 2);
        settings->slot_timeout_ms = 700;
    }
}

static void run_until(int64_t at_ms) {
    while (sim.now_ms < at_ms && !sim.violation[0] && sim_step())
        continue;
    if (sim.now_ms < at_ms) /* No worker is left. */
        sim.now_ms = at_ms;
}

static void run_schedule(uint64_t seed, uint64_t traits, int scale) {
    memset(&sim, 0, sizeof sim); /* It is too large for a literal on the stack. */
    sim.seed = seed;
    sim.traits = traits;
    sim.scale = scale;
    sim.now_ms = sim.began_at_ms = EPOCH_MS;
    sim_seed(seed);
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = (time_t)SCHEDULE_LIMIT_S * (scale / FEW_WORKERS)},
              NULL);
    json_t **tables[] = {&sim.objects, &sim.checkpoints, &sim.dead_members, &sim.epochs};
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        *tables[i] = sim_keep(json_object());
    if (!traits)
        pick_traits();
    configure(&sim.settings);
    redis_model_reset();
    if (!scenario_plan()) {
        faults_plan();
        rollback_plan();
        workload_plan();
        if (has(CONCURRENT))
            concurrent_plan();
    }

    run_until(EPOCH_MS + BUSY_MS);
    while (!kafka_is_settled() && sim.now_ms < EPOCH_MS + SETTLE_LIMIT_MS && !sim.violation[0])
        run_until(sim.now_ms + FLEET_TICK_MS);
    check_replies();
    scenario_check();
    if (!kafka_is_settled())
        sim_violation("an answered record was never committed");

    for (int64_t end_ms = sim.now_ms + CLEAN_LIMIT_MS; !sim.violation[0] && !check_is_clean(sim.now_ms >= end_ms);) {
        if (!sim.redis_full) /* As if each session's idle timeout had passed. */
            redis_model_command("ZUNIONSTORE " NAMESPACE ":idle 1 " NAMESPACE ":idle WEIGHTS 0");
        if (sim.rollbacks) /* And as if each job that Redis still takes for running had been claimed long ago. */
            redis_model_command(
                "EVAL %s 0",
                "for _, key in ipairs(redis.call('KEYS', '" NAMESPACE ":s[eo][sl]*:*')) do "
                "if redis.call('HEXISTS', key, 'job') == 1 then redis.call('HSET', key, 'patience_ms', 0) end end");
        run_until(sim.now_ms + 300);
    }
    nodes_end();
    settings_free(&sim.settings);
    sim_release();
}

static uint64_t read_traits(char **names) {
    uint64_t traits = 0;
    for (; *names; names++) {
        enum trait trait = 0;
        while (trait < TRAIT_COUNT && strcmp(trait_names[trait], *names) != 0)
            trait++;
        if (trait == TRAIT_COUNT) {
            (void)fprintf(stderr, "unknown trait: %s\n", *names);
            exit(2);
        }
        traits |= (uint64_t)1 << trait;
    }
    return traits;
}

static int compare_scales(void) {
    static const int scales[] = {FEW_WORKERS, MAX_NODES};
    double commands[COUNT_OF(scales)];
    redis_model_start();
    for (size_t i = 0; i < COUNT_OF(scales) && !sim.violation[0]; i++) {
        run_schedule(1, (uint64_t)1 << SKEWED, scales[i]);
        commands[i] = (double)sim.redis_commands / (double)sim.job_count;
        printf("%d workers: slots %.1f%% busy, %.0f Redis commands a job\n", scales[i], sim.busy_share * 100,
               commands[i]);
        if (commands[i] > commands[0] * MAX_GROWTH)
            sim_violation("Redis's work for a job grows with the number of workers");
    }
    redis_model_stop();
    printf("%s\n", sim.violation);
    return sim.violation[0] != 0;
}

int main(int argc, char **argv) {
    sim_verbose = argc > 1 && strcmp(argv[1], "-v") == 0;
    argv += sim_verbose;
    log_set_level(LOG_LEVEL_OFF);
    if (argc - sim_verbose == 2 && strcmp(argv[1], "scale") == 0)
        return compare_scales();
    if (argc - sim_verbose < 3) {
        (void)fputs("usage: simulation [-v] FIRST_SEED COUNT [TRAIT...], or simulation scale\n", stderr);
        return 2;
    }
    uint64_t first = strtoull(argv[1], NULL, 10), count = strtoull(argv[2], NULL, 10), traits = read_traits(argv + 3);
    redis_model_start();
    size_t records = 0;
    for (uint64_t seed = first; seed < first + count && !sim.violation[0]; seed++) {
        run_schedule(seed, traits, FEW_WORKERS);
        records += sim.entry_count;
    }
    redis_model_stop();
    if (!sim.violation[0]) {
        printf("%llu schedules with %zu records kept the promises\n", (unsigned long long)count, records);
        return 0;
    }
    printf("seed %llu (", (unsigned long long)sim.seed);
    for (enum trait trait = 0; trait < TRAIT_COUNT; trait++)
        if (has(trait))
            printf("%s%s", sim.traits & (((uint64_t)1 << trait) - 1) ? " " : "", trait_names[trait]);
    printf("): %s\n", sim.violation);
    return 1;
}
