/* Describes one sandbox that is to be started on this machine, in a form that may be passed to another thread. */
#pragma once

#include "worker/sandbox/quota.h"
#include "worker/sandbox/snapshot.h"

struct local_plan {
    char *id, *folder, *fleet, *namespace, *image;
    const char *run_dir, *changes_dir; /* Lent. */
    char *proof;                       /* The guest's variable for admitting workers, or NULL. */
    bool writable, for_one_job;
    bool has_own_environment; /* It has `workdir`, `env` or `hosts`, which an interpreter that has started lacks. */
    struct quota quota;
    json_t *options;           /* All of them, as a copy that no other thread has. */
    struct snapshot *snapshot; /* The snapshot to restore, or NULL. */
    bool from_template;        /* The snapshot is a template, which has run no job. */
    bool ephemeral;            /* It need not outlive the worker. */
};
