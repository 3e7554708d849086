/* A job, read from a Kafka record and checked against the protocol. The operator's limits are policy.h's. */
#pragma once

#include "common/wire/codec.h"
#include "common/wire/op.h"

#define PROTOCOL_VERSION 1
#define RECORD_MAX_BYTES ((size_t)900 * 1024)
#define NAME_MAX_BYTES 128 /* Of an id, a session or a user. */
#define META_MAX_BYTES 4096
#define LABELS_MAX_COUNT 64
#define LABELS_MAX_BYTES 16384 /* Of all names and values. */

struct job {
    /* The job in normal form, which owns all the text below: no null fields; `op` and, where it applies, `language`
     * present and spelt as in the schema; `id`, `session`, `target`, `call` and `into` as text; each file's `data`
     * binary and `mode` an integer; paths as job/paths.h says; times in seconds and `cpus` reals; `signal` a number;
     * a `spawn` or `watch` with its `process`; `allowed_imports` and `hosts` sorted; a tool's `error` text. A rejected
     * job keeps only its valid `id`, `session`, `user`, `reply_to`, `meta` and `op`. */
    json_t *body;
    enum encoding encoding;
    enum op op;
    const char *id;
    const char *session, *user, *reply_to; /* NULL if absent or invalid. */
    json_t *meta, *sandbox;                /* Likewise. */
    bool continues, restart_if_lost;
    bool concurrent;       /* See op_is_concurrent(). */
    int64_t timeout_ms;    /* 0 if not stated. */
    int64_t expires_at_ms; /* INT64_MAX if not stated. */
    char hash[65];         /* Of the normal form without reply_to, meta and expires_at; the same in both encodings. */
};

struct job_source {
    const char *namespace;
    bool control; /* It came on the control topic. */
    const void *key, *value;
    size_t key_len, value_len;
};

enum job_reading {
    JOB_VALID,
    JOB_REJECTED,   /* err names the field. Whatever a reply needs is filled in, as far as it is valid. */
    JOB_UNREADABLE, /* There is no id to reply to. */
};

/* Call job_clear() afterwards, whatever it returns. */
enum job_reading job_read(struct job *job, const struct job_source *source, struct error *err);
void job_clear(struct job *job);

/* A level names what a worker or a guest understands: 1 for release 0.1.0, and 2 for this one. */
int job_level(const struct job *job); /* The least that a valid job needs, apart from its sandbox's options. */
