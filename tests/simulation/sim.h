/* Runs the fleet's real decisions and real Redis scripts against models of Kafka, sandboxes and the store, on a
 * simulated clock. One seed gives one schedule: its workload, its faults and every delay. */
#pragma once

#include "common/base/memory.h"
#include "worker/fleet/fleet.h"
#include "worker/fleet/kafka/intake.h"
#include "worker/fleet/redis/connection.h"
#include "worker/run/run.h"

#define NAMESPACE "sim"
#define PARTITIONS 3 /* Of each topic. */
#define SITES 2
#define MAX_NODES 200
#define MAX_JOBS 3200
#define MAX_OFFSETS 3200
#define MAX_SESSIONS 8
#define MAX_GUESTS 4096
#define LEASE_MS 1000
#define BUSY_MS 3000 /* Jobs and faults begin within it. */

/* What a schedule may contain. Each seed picks a few, so that one fault does not always hide another. */
enum trait {
    CRASHES,
    FREEZES,
    CUTS, /* One worker loses Redis or Kafka. */
    DRAINS,
    REBALANCES,
    REDIS_OUTAGE,
    REDIS_FULL,
    DATA_LOSS, /* Redis comes back empty. */
    EXPIRY,    /* Results outlive their TTL. */
    LOST_MAIL,
    ENGINE_OUTAGE,
    SANDBOX_DEATHS,
    HOST_LOSS,
    HOST_DRAIN, /* A host's workers drain, and then it goes. */
    STORE_OUTAGE,
    RECREATION, /* The jobs topic is deleted and created again. */
    TRUNCATION, /* A partition loses its newest records. */
    GAPS,       /* Some offsets have no record, as with transactions. */
    NO_SWEEP,
    POOL,
    TIGHT, /* Too few slots and sandboxes. */
    SHORT_IDLE,
    REPEATS,
    SIGNALS,
    POISON,
    DURABLE,
    SCATTERED,     /* A session's jobs go to any partition, as when partitions are added. */
    UNHEALTHY,     /* One worker is cut off from its engine. */
    LOW_MEMORY,    /* One site has no memory to spare. */
    CAPS,          /* The user may run few jobs at once. */
    ROLLBACK,      /* Redis fails over, and loses its last writes. */
    TWO_PRIMARIES, /* After each failover, one worker goes on with the old primary for a while. */
    SLOW_LISTING,  /* A survey takes longer than a lease. */
    LOST_ACKS,     /* A guest may not hear that its result is safe. */
    OLD_GUESTS,    /* They keep no journal. */
    SHORT_JOURNAL, /* A journal holds fewer jobs than Redis loses. */
    FORGERY,       /* A guest gives another's journal as its own. */
    SKEWED,        /* From here on, each is a scenario of scenarios.c, and no seed picks it. */
    FLOOD,
    CAPPED,
    NESTED,
    RARE_IMAGES,
    SILENT,
    CROWDED,    /* No scenario, though no seed picks it: one user sends more slow jobs than a reader holds. */
    CONCURRENT, /* Likewise: sessions also get writes to a spawned program. */
    SNAPSHOTS,  /* The backend has them, though some fail to be taken, fetched or restored. */
    TRAIT_COUNT,
};

enum kind {
    KIND_CELL,
    KIND_BLOCKER, /* Runs until it is cancelled. */
    KIND_TOOL,    /* Runs until its call is answered. */
    KIND_POISON,  /* Kills each worker that runs it. */
    KIND_EXPIRED,
    KIND_CLOSE,
    KIND_RESET,
    KIND_HISTORY,
    KIND_FORK,
    KIND_CONTROL,
    KIND_PROCESS,
    KIND_GARBAGE,
};

struct session {
    char name[8];
    bool durable, harmed; /* A fault has taken a sandbox of its. */
    bool disordered;      /* Kafka lost a job of its, or gave one out of order. */
    bool forgotten;       /* Redis lost something of it that no guest could make up for. */
    struct planned *fork; /* What made it, if a fork did. */
    json_t *forked_state;
};

/* A job, which more than one record may carry. */
struct planned {
    int number, executions, kills;
    enum kind kind;
    struct session *session, *into;
    char *text;
    int64_t duration_ms, ended_at_ms;
    bool big, signalled;
    bool unaccounted;            /* It may have run with no reply that says so. */
    bool forgotten, signal_lost; /* By Redis, beyond recovery. */
    bool finished;               /* A Redis has taken its result. */
    bool result_lost;            /* Its guest's journal was read while that did not have its result. */
    struct planned *unblocks;    /* Is cancelled only once this one has its reply. */
    struct planned *flood;       /* The next job of its flood, which is cancelled with it. */
    json_t *first_result;
    struct session *beside; /* For KIND_PROCESS, in place of `session`. */
    struct guest *written_in;
};

struct entry {
    struct planned *job;
    struct record record;
    struct header header;
    size_t index;
    json_t *reply;
    int64_t replied_at_ms;
    bool deleted;     /* From its partition. */
    bool forgettable; /* It may be read again after Redis has forgotten its reply. */
};

/* A worker, which is also each of its ports. */
struct node {
    long incarnation; /* Its latest. It abandons a name whose joining was not answered. */
    char id[8];
    struct fleet *fleet;
    json_t *sites, *images;
    bool dead, draining, leaving, troubled; /* A fault has made it miss heartbeats. */
    int64_t frozen_until_ms, redis_cut_until_ms, kafka_cut_until_ms, drain_deadline_ms;
    int64_t unhealthy_from_ms, unhealthy_until_ms, lacked_room_at_ms;
    int64_t request_at_ms, reply_at_ms; /* Of its last, to keep the connection in order. */
    bool in_group, left_group, pumping;
    int generation;
    struct reading {
        bool assigned, paused, told_end;
        bool misled; /* It has been given a record of a changed log that the worker does not check first. */
        int64_t fetched_at_ms;
        size_t position;
        size_t losses; /* The log's, when the position was last set. */
    } readings[2][PARTITIONS];
};

struct guest {
    struct sandbox_ref ref;
    char fleet[40];
    int site;
    struct node *creator;
    bool alive, handed_out, acknowledged, running, from_snapshot;
    bool unchecked, order_lost; /* Since Redis lost writes: its journal is unread; one of them ordered it destroyed. */
    int64_t era, epoch, count;
    json_t *journal, *session_note;
    int last_write; /* The number of its latest KIND_PROCESS. */
    struct planned *claimed_for;
    struct link *link;
    struct planned *job;
    json_t *state, *before, *result; /* A state is the numbers of the jobs that made it. */
};

struct link {
    struct node *node;
    struct guest *guest;
    const struct link_hooks *hooks;
    void *arg;
    int64_t epoch;
    bool closed, broken, observer;
    struct run *run;
    frame_fn *recalled; /* The rest is for a recall. */
    void *recalled_arg;
    int64_t era, after;
    json_t *journal;
};

struct sim {
    uint64_t seed, traits;
    int64_t now_ms, began_at_ms;
    bool over;
    char violation[512];
    struct settings settings;

    struct node nodes[MAX_NODES];
    size_t node_count;
    int other_deaths; /* Of workers, and not by poison. */
    int drains;       /* A death after a job was adopted from a drain is not counted against it. */

    struct session sessions[MAX_SESSIONS];
    struct planned jobs[MAX_JOBS];
    struct entry entries[MAX_JOBS];
    size_t session_count, job_count, entry_count, unsent;

    struct log {
        struct entry *entries[MAX_OFFSETS]; /* NULL for a gap. */
        size_t length, committed;
        size_t losses;               /* How often it has lost records. */
        int64_t unreadable_until_ms; /* Readers take a while to find it again after that. */
    } logs[2][PARTITIONS];
    int generation;

    struct guest guests[MAX_GUESTS];
    size_t guest_count;
    int64_t engine_down_until_ms[SITES], redis_down_until_ms, store_down_until_ms;
    bool site_gone[SITES], redis_full, losing_writes;
    int rollbacks;
    bool site_heard[SITES];       /* A worker on it has renewed its lease since Redis was emptied. */
    char fleet_id[FLEET_ID_SIZE]; /* The first. */
    bool fleet_replaced; /* A new worker found Redis empty before an old one did, so old sandboxes are strangers. */
    struct node *on_old_primary;
    int scale; /* The number of workers under SKEWED, and what that measures. */
    int64_t redis_commands;
    size_t records_mailed;
    double busy_share;

    json_t *objects, *checkpoints, *dead_members, *epochs;
};

extern struct sim sim;
extern bool sim_verbose;

/* events.c */
typedef void event_fn(void *arg);
/* An event for a frozen node waits for it. node may be NULL. */
void sim_after(int64_t delay_ms, struct node *node, event_fn *fn, void *arg);
bool sim_step(void); /* False once no event is left. */
void sim_seed(uint64_t seed);
int64_t sim_between(int64_t least, int64_t most);
bool sim_chance(int percent);
int64_t sim_latency_ms(void);
void *sim_allocate(size_t size); /* Zeroed. It lasts until sim_release(), as does what sim_keep() takes. */
json_t *sim_keep(json_t *value);
void sim_release(void);
const struct error *sim_error(enum error_kind kind);
PRINTF(1) void sim_violation(const char *format, ...);
PRINTF(1) void sim_trace(const char *format, ...);

static inline bool has(enum trait trait) {
    return sim.traits >> trait & 1;
}

static inline bool loses_writes(void) {
    return has(ROLLBACK) || has(DATA_LOSS);
}

/* If not, jobs may run again, though never on a state that has them already. */
static inline bool can_recover(void) {
    return !sim.rollbacks || (!has(OLD_GUESTS) && !sim.fleet_replaced);
}

/* redis_model.c */
void redis_model_start(void);
void redis_model_stop(void);
redisReply *redis_model_command(const char *format, ...); /* Lent until the next. */
void redis_model_reset(void);
void redis_model_snapshot(void);
void redis_model_roll_back(void);
void redis_model_expire_results(void);
void redis_model_set_full(bool full);

/* routine_checker.c */
#define ROUTINE_COPY "2"        /* The database that has the copy. */
bool routine_check_begin(void); /* False if this call is not to be checked. */
void routine_check_end(const json_t *routine_answer, const json_t *full_answer);

/* kafka_model.c */
void kafka_append(struct planned *job, int partition);
void kafka_rebalance(void *unused);
void kafka_recreate(void);
void kafka_truncate(void);
void kafka_leave(struct node *node);
bool kafka_is_settled(void); /* Every record has its reply, and is committed. */

/* sandbox_model.c, guest_model.c */
struct guest *guest_create(int site, const char *id, const char *fleet);
void guest_kill(struct guest *guest);
void link_break(struct link *link, enum error_kind kind);
bool link_is_live(const struct link *link);
int site_number(const char *name);
bool site_lacks_memory(const struct node *node);
bool site_answers(int site);
struct guest *guest_named(const char *id);

/* concurrent_model.c */
void concurrent_plan(void);
void concurrent_start(struct link *link, struct planned *job, const struct run_hooks *hooks, void *arg,
                      const bool *closed);
void concurrent_write(struct guest *guest, struct planned *job); /* The effect, also of one that runs as ordinary. */
void concurrent_check(const struct entry *entry);

/* journal_model.c */
void journal_note_run(struct guest *guest, json_t *notes, bool fresh);
void journal_note_ending(struct guest *guest, json_t *note);
void link_end_recall(struct link *link, json_t *journal);

/* rollback.c */
void rollback_plan(void);
void rollback_note_verdict(enum script script, const json_t *args, const json_t *answer, const json_t *result);
void rollback_note_start(struct guest *guest); /* Of a job. */
void rollback_note_death(struct guest *guest); /* By a fault. */

/* workload.c */
void workload_plan(void);
/* Takes fields. */
struct planned *workload_send(enum kind kind, json_t *fields, int64_t duration_ms, int64_t at_ms, int partition);
void workload_replied(struct entry *entry);
void workload_saw_call(struct planned *job);

/* faults.c */
void faults_plan(void);
void node_start(void *sites);
void node_crash(void *arg);
void nodes_end(void);
struct node *node_named(const char *member);

/* scenarios.c */
bool scenario_plan(void); /* False if the traits name none. */
void scenario_check(void);

/* room_checker.c */
void check_room(struct node *node); /* On each tick. */
void check_full(const struct node *refuser);
void check_creation(const struct node *creator);

/* checker.c */
void check_offer(const struct node *node, const json_t *args);
void check_verdict(enum script script, const json_t *args, const json_t *answer);
bool check_results_agree(const struct planned *job, const json_t *first, const json_t *second);
void check_replies(void);
bool check_is_clean(bool complain); /* Whether no sandbox or key is left that should not be. */
