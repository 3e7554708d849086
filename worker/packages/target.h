/* The Python that wheels are chosen for, as its sandbox describes it: the wheel tags that it accepts, the values of its
 * markers, and the packages that it already has. */
#pragma once

#include "common/base/value.h"
#include "worker/packages/requirement.h"
#include "worker/packages/version.h"

struct target {
    struct version python;
    char label[160];             /* For messages. */
    json_t *markers;             /* Name to text. */
    json_t *installed;           /* Normalised name to the text of a version. */
    json_t *tags;                /* Each wheel tag that it supports, to its rank. The best is 0. */
    struct requirements needs;   /* What the installed packages ask of others, */
    struct text_list dependants; /* and whose each of those is. */
};

/* Shares nothing with `python`, the untrusted field of a `resolve` frame, so a thread may have the target. Call
 * target_clear() afterwards, whatever it returns. */
int target_read(struct target *target, const json_t *python, struct error *err);
void target_clear(struct target *target);
