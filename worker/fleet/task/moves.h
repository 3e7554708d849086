/* The state machine of a task, as data: its states, the events that move it, and the table of legal moves. It does
 * nothing itself. advance.c looks each event up here and performs the move's action, and a test draws the diagram in
 * docs/architecture.md from the same table. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum task_state {
    TASK_QUEUED,          /* New, or behind another job of its session. */
    TASK_READY,           /* Waits for the scheduler to let it be offered. */
    TASK_OFFERING,        /* Waits for the offer script's verdict. */
    TASK_BACKING_OFF,     /* Waits a moment before it is offered again. Another worker may be running it. */
    TASK_NEEDS_PERMIT,    /* Its user is at a cap. */
    TASK_NEEDS_SANDBOX,   /* Waits for a slot and a new sandbox's room, or for another worker that has them. */
    TASK_NEEDS_SLOT,      /* Waits for a slot to run in. */
    TASK_NEEDS_EXCLUSIVE, /* Is on its last attempt, and waits for its turn among those that are. */
    TASK_PROVISIONING,    /* Its new sandbox is being created and restored. */
    TASK_LOADING_HISTORY, /* From here to TASK_FINISHING it holds a claim. */
    TASK_LINKING,         /* Waits for the link to its guest. */
    TASK_RECONNECTING,    /* Its link broke. It waits a moment, and is offered again with its claim. */
    TASK_RUNNING,
    TASK_SAVING,     /* It has run, and its checkpoint is being written. */
    TASK_STORING,    /* Its large result is being copied to the store. */
    TASK_FINISHING,  /* Waits for the finish script. */
    TASK_CONCLUDING, /* Redis has its result. It waits to load that from the store, or for a closed sandbox to go. */
    TASK_REPLYING,
    TASK_ENDED,
    TASK_SAME, /* In a move: the task stays in its state, and goes on waiting for what it waited for. */
};

enum task_event {
    EVENT_NONE,

    /* Named by a callback. */
    EVENT_TURN,       /* It is the first of its session. */
    EVENT_UNREADABLE, /* Its record has no id to reply to. */
    EVENT_GRANTED,    /* The scheduler gives it what it waited for. */
    EVENT_PLACED,     /* Another worker is to create its sandbox. */
    EVENT_OVERDUE,    /* It has expired or been refused while it waited for the scheduler. */
    EVENT_HINT,       /* Redis may have news of it. */
    EVENT_TIMER,
    EVENT_VERDICT,       /* The offer or finish script has answered, or failed. */
    EVENT_EARLY_VERDICT, /* The same, of an offer that it made while queued. */
    EVENT_SANDBOX_READY,
    EVENT_SANDBOX_FAILED,
    EVENT_RESTORE_FAILED,
    EVENT_ACTED,      /* A concurrent job has had its effect, and goes on waiting for output. */
    EVENT_RAN,        /* The guest has given a result. */
    EVENT_RUN_FAILED, /* The guest will give none. */
    EVENT_PREEMPTED,  /* Another job's last attempt must have its turn. */
    EVENT_DONE,       /* What the state waits for has ended, well or badly. */
    EVENT_DROP,       /* The worker gives up its unstarted jobs: it drains, or has lost the partition. */
    EVENT_END,        /* The worker has no more to do for it. */

    /* Returned by an action. An action may return the events above too, when it finds nothing to wait for. */
    EVENT_RESULT,   /* Redis had a result for the record already. */
    EVENT_ANSWERED, /* The broker has the record's reply already. */
    EVENT_CLAIMED,
    EVENT_WANTS_PERMIT,
    EVENT_WANTS_SANDBOX,
    EVENT_WANTS_SLOT,
    EVENT_WANTS_EXCLUSIVE,
    EVENT_YIELDED, /* A job behind it in its session's queue must go first. */
    EVENT_NOT_YET,
    EVENT_DISCONNECTED, /* It holds a claim, and knows nothing of its sandbox. */
    EVENT_GIVEN_UP,     /* Its claim ends without a result from the guest. */
    EVENT_FINISHED,     /* Redis has taken its result. */
    EVENT_OFFER_AGAIN,
    EVENT_REPLY, /* This worker is the one to publish the result. */
};

enum task_action {
    DO_NOTHING,
    DO_AWAIT_OFFER,
    DO_TAKE_SLOT_AND_OFFER,
    DO_OFFER,
    DO_OFFER_EARLY,
    DO_READ_VERDICT,
    DO_READ_EARLY_VERDICT,
    DO_WAKE_FIRST_IN_SESSION,
    DO_BACK_OFF,
    DO_AWAIT_PERMIT,
    DO_AWAIT_SANDBOX,
    DO_PLACE,
    DO_AWAIT_SLOT,
    DO_AWAIT_EXCLUSIVE,
    DO_PROVISION,
    DO_TELL_OF_PULL,
    DO_JUDGE_FAILED_SANDBOX,
    DO_JUDGE_FAILED_RESTORE,
    DO_OPEN_CLAIM,
    DO_LINK,
    DO_RUN,
    DO_POLL_SIGNALS,
    DO_LET_NEXT_START,
    DO_JUDGE_BROKEN_LINK,
    DO_JUDGE_FAILED_RUN,
    DO_DETACH,
    DO_CLOSE_RUN,
    DO_SAVE,
    DO_STORE,
    DO_FINISH,
    DO_READ_FINISH,
    DO_TAKE_RESULT,
    DO_DELIVER,
    DO_REPLY,
    DO_SEND_DEAD_LETTER,
    DO_REMEMBER_HINT,
    DO_END_ANSWERED,
    DO_END,
};

#define IN(state) (1U << TASK_##state)
#define IN_ANY (IN(ENDED) - 1)

struct task_move {
    unsigned from; /* A set of states. */
    enum task_event event;
    enum task_state to;
    enum task_action action; /* Performed once the task is in its new state. */
};

/* The first row that fits, or NULL if the event is illegal in that state. */
const struct task_move *task_move_find(enum task_state state, enum task_event event);
