/* Parses what a kernel sends to the guest: lines of JSON, some followed by the raw bytes of a part. A cell can write
 * to the channel too, so nothing in it is trusted. */
#pragma once

#include "worker/guest/result/result.h"

struct channel {
    struct buffer in;
    int64_t part_left;
};

/* 1 with *message set, 0 if no whole message has come, or -1: ERROR_FULL if there is no memory to decode it.
 * The parts of job `count` go to result, if there is one.
 */
int channel_next(struct channel *channel, struct result *result, int64_t count, json_t **message, struct error *err);
