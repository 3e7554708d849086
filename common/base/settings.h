/* The program's settings, and the parser that reads them from the command line and the environment. One table
 * (settings/table.c) defines each setting's flag, variable, default and help. A flag beats a variable, which beats
 * the default. A command adds flags of its own through `struct command_line`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/backend_table.h"
#include "common/base/buffer.h"
#include "common/base/text_list.h"
#include "common/base/value.h"

#define NAMESPACE_MAX_BYTES 32
#define SANDBOX_MIN_MEMORY_MB 16
#define SANDBOX_MIN_CPUS 0.01

/* What a sandbox may use: once as defaults, once as caps. */
struct sandbox_limits {
    int64_t memory_mb, disk_mb, max_processes;
    double cpus;
    int64_t idle_timeout_ms, timeout_ms;
    bool network, subprocesses, writable;
};

struct kubernetes_settings {
    char *kubeconfig, *namespace, *guest_image, *runtime_class;
    struct text_list node_selector, annotations, tolerations, pull_secrets;
    int64_t cpu_request_percent, memory_request_percent, check_port;
    int64_t schedule_timeout_ms, start_timeout_ms, eviction_grace_ms;
    bool allow_open_network;
};

struct egress_settings {
    char *upstreams_file, *proxy;
    bool proxy_resolves;
    int64_t mb; /* 0 is no limit. */
};

/* Text that was not set and has no default is NULL. */
struct settings {
    char *brokers, *redis, *store, *listen, *advertise;
    struct text_list namespaces;    /* At least one. A client takes exactly one. */
    struct text_list kafka_options; /* name=value: the variable's, the file's, then the flags'. The last wins. */
    char *kafka_options_file;
    int64_t partitions, replication, redis_min_replicas;
    int log_level;
    bool log_level_stated; /* By a flag or a variable. */

    char *backend, *image;
    bool backend_stated, image_stated;                 /* By a flag or a variable. */
    struct text_list allowed_backends, allowed_images; /* Besides `backend` and `image`. */
    struct sandbox_limits defaults, caps;
    bool writable_cap_stated, allowed_hosts_stated, headroom_stated;
    struct text_list hosts, allowed_hosts; /* A sandbox's default, and what a job may name. */
    char *run_dir; /* Holds local sandboxes' sockets. Workers that share it adopt each other's sandboxes. */
    char *changes_dir;
    char *docker_runtime, *docker_network;
    bool nested_bwrap, templates, docker_direct;
    struct text_list preload;
    int64_t max_pulls, image_cache_mb;
    struct kubernetes_settings kubernetes;
    struct egress_settings egress;

    int64_t concurrency, max_sandboxes, pool_size, pool_growth, backlog_mb;
    int64_t memory_headroom_mb, total_memory_mb, user_concurrency,
        user_sandboxes; /* For the last three, 0 is no limit. */
    int64_t drain_timeout_ms, result_ttl_ms, lease_ms, slot_timeout_ms, unreachable_timeout_ms;
    int64_t guest_grace_ms, sweep_interval_ms;
    int64_t artifact_ttl_ms, checkpoint_ttl_ms;
    char *store_public_endpoint;

    struct text_list allowed_packages, package_indexes, wheelhouses;
    char *package_cache;
    int64_t package_cache_mb;

    struct text_list api_keys, e2b_templates;
    char *api_keys_file, *link_secret, *ports_origin, *tls_cert, *tls_key;
    int64_t max_requests, max_upload_mb, request_timeout_ms;

    const char *worker_flag; /* Not in the table: a flag that was given and that only a worker reads, or NULL. */
    bool embedded;           /* Not in the table: the worker is the embedded stack's, and its sandboxes end with it. */
};

enum command {
    COMMAND_WORKER = 1 << 0,
    COMMAND_RUN = 1 << 1,
    COMMAND_SUBMIT = 1 << 2,
    COMMAND_DEV = 1 << 3,
    COMMAND_SERVE = 1 << 4,
    COMMAND_MCP = 1 << 5,
    COMMAND_RECORD = 1 << 6,
    COMMAND_REPLAY = 1 << 7,
    COMMAND_STATUS = 1 << 8,
    COMMAND_DOCTOR = 1 << 9,
    COMMANDS_ALL = (1 << 10) - 1,
    /* Those that are a worker, may embed one, or check one's set-up. */
    COMMANDS_WORKING = COMMANDS_ALL & ~(COMMAND_RECORD | COMMAND_STATUS),
};

/* How a value is written, and the type of the field that takes it. */
enum setting_kind {
    SETTING_TEXT,     /* char * */
    SETTING_FLAG,     /* bool: --x, --x=false */
    SETTING_INTEGER,  /* int64_t */
    SETTING_REAL,     /* double */
    SETTING_DURATION, /* int64_t, in milliseconds */
    SETTING_CHOICE,   /* int: the index in `choices` */
    SETTING_LIST,     /* struct text_list: repeated, or with commas */
    SETTING_PAIRS,    /* struct text_list of name=value: repeated, or in a variable with semicolons */
    SETTING_TEXTS,    /* struct text_list: repeated, and each taken whole */
};

struct setting {
    const char *flag; /* Without dashes. The variable is SANDFLEET_FLAG; a command's own flags have none. */
    enum setting_kind kind;
    size_t at;           /* The field's offset. */
    const char *initial; /* As a user would write it. NULL leaves the field zero. */
    const char *help;
    unsigned commands;                      /* The commands that take it. Unused in own flags. */
    char letter;                            /* A short form. */
    const char *operand;                    /* What --help calls the value, if its kind does not say enough. */
    const char *alias;                      /* A second variable, which loses to the first. */
    bool alias_in_kb;                       /* The setting is in MB. */
    bool secret;                            /* Its value is never quoted. */
    double least, most;                     /* Of a number; milliseconds for a duration. A `most` of 0 is no limit. */
    const char *choices;                    /* "a|b|c", for text, a list's items or a choice. */
    const char *(*check)(const char *text); /* Of text or a list's item: NULL if good, else what was expected. */
};

extern const struct setting settings_table[];
extern const size_t settings_count;

struct command_line {
    enum command command;
    const char *usage;   /* "sandfleet run [options] [FILE]" */
    const char *summary; /* A paragraph for --help. */
    /* The command's own flags, with offsets into own_values, which starts zeroed. One hides a table's flag of the same
     * name. */
    const struct setting *own;
    size_t own_count;
    void *own_values;
    size_t max_arguments;
    struct text_list arguments; /* Filled in: what is not a flag, `-`, and all after `--`. */
};

enum { SETTINGS_HELP = 1 };

/* argv holds what follows the command's name. Returns 0, SETTINGS_HELP for -h or --help, or -1 with the flag or
 * variable named. Whatever it returns, call settings_free() and command_line_free() afterwards. */
int settings_read(struct settings *settings, struct command_line *line, int argc, char *const *argv, struct error *err);
/* The defaults alone, with nothing from SANDFLEET_* variables. Call settings_free() afterwards. */
void settings_init(struct settings *settings);
void settings_free(struct settings *settings); /* Every text in it must be from malloc(). */
void command_line_free(struct command_line *line);

void settings_help(const struct command_line *line, struct buffer *out);
void settings_markdown(struct buffer *out); /* The table of docs/operating/configuration.md. */

char *settings_cache_path(const char *name); /* Under the user's cache directory. It may not exist. */
bool namespace_is_valid(const char *name);
/* "500ms", "1.5s", "5m", "1h", "7d", or bare seconds. */
bool duration_parse(const char *text, int64_t *ms);
void duration_format(char out[32], int64_t ms);
