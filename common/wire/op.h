/* The table of ops: what validation, the clients and the fleet need to know about each kind of job. A new op takes a
 * row here, its fields in job/fields.c and the schemas, and its steps in the guest. */
#pragma once

#include "common/base/value.h"

enum op {
    OP_EXECUTE,
    OP_INVOKE,
    OP_COMMAND,
    OP_INSTALL,
    OP_WRITE_FILES,
    OP_READ_FILE,
    OP_LIST_FILES,
    OP_DELETE_FILE,
    OP_HISTORY,
    OP_OPEN,
    OP_RESET,
    OP_CLOSE,
    OP_FORK,
    OP_CANCEL,
    OP_TOOL_RESULT,
    OP_SPAWN,
    OP_PROCESS,
    OP_LIST_PROCESSES,
    OP_UPDATE,
    OP_SUSPEND,
    OP_STAT_FILE,
    OP_MAKE_FOLDER,
    OP_MOVE_FILE,
    OP_WATCH,
    OP_START_INTERPRETER,
    OP_RESTART_INTERPRETER,
    OP_STOP_INTERPRETER,
    OP_LIST_INTERPRETERS,
    OP_COUNT,
};

struct op_traits {
    const char *name;
    bool signal;        /* It is a message to another job, and reaches no sandbox of its own. */
    bool concurrent;    /* It always runs beside the session's current job. Some others do if they ask to. */
    bool needs_session; /* It is rejected without one, since it would mean nothing in a sandbox of its own. */
    bool runs_code;     /* It runs the caller's code or program. */
    bool changes_state; /* It may change the session's files or variables, so the last checkpoint is out of date. */
    bool in_history;    /* The session's history keeps its result. */
    bool is_level_2;    /* Release 0.1.0 does not know it. */
    bool discards;      /* It throws away what the session held, so it succeeds on a lost session too. */
    bool saves;         /* Its purpose is a checkpoint, so it fails if none can be written. */
    bool never_creates; /* Its session must exist already, as with `continues`. */
};

const struct op_traits *op_traits(enum op op);
const char *op_name(enum op op);
/* Reads the `op` of a job that has not been validated. False, with *op left alone, if it is absent or unknown. */
bool op_read(const json_t *body, enum op *op);
bool op_is_concurrent(const json_t *body);  /* Whether such a job does not wait for its session's current job. */
bool op_is_for_control(const json_t *body); /* Whether it goes to the control topic: it is concurrent or a signal. */
