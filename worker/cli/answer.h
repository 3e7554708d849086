/* Turns an asynchronous call into a blocking one, for commands such as status and doctor that do one thing at a
 * time. It runs the loop until the call's callback has delivered a value or an error. */
#pragma once

#include <uv.h>

#include "common/base/value.h"

/* Start it as all zeroes, and pass it as the callback's arg. */
struct answer {
    bool came;
    json_t *value;
    struct error err;
};

void answer_done(void *answer, const struct error *err);                 /* A done_fn. */
void answer_value(void *answer, json_t *value, const struct error *err); /* A view_fn. */
/* Gives the caller the value, which is JSON's null if there was none, or NULL and err. It can then be used again. */
json_t *answer_await(struct answer *answer, uv_loop_t *loop, struct error *err);
