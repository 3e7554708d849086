/* Replays one run in a fresh session. It sends a step at a time, answers its tool calls from the recording, compares
 * its reply, and gives the run's outcome to the batch. Loop thread only. */
#pragma once

#include "common/client/client.h"
#include "worker/replay/attachments.h"
#include "worker/replay/compare/rules.h"

struct replay_options {
    struct rules rules;
    const char *backend, *image; /* NULL for the recording's, or else the fleet's. */
    int64_t timeout_ms;          /* Likewise 0. */
    int64_t until;               /* The last step to run, or 0. */
    bool keep;
};

/* What the players of a batch share, and borrow. */
struct play_context {
    const struct replay_options *options;
    struct client *client;
    struct attachments attachments;
    struct error halt;  /* Once it has a kind, no further step is sent. A player sets it if the fleet is silent. */
    int64_t steps_done; /* For a display of progress. */
    /* Lends the outcome (outcome.h). The player is gone by then. */
    void (*finished)(void *arg, size_t slot, const json_t *outcome);
    void *arg;
};

struct player;

struct player *player_start(struct play_context *context, json_t *run, int64_t index, size_t slot); /* Takes run. */
void player_cancel(struct player *player); /* After a halt: stops the job in hand. */
