/* Compares the replays of one run on two images, for --against. The passes alternate between the images. The first two
 * are compared with each other. While steps differ, each image gets up to two more passes, and a field in which an
 * image differs from its own first pass is unstable. Replies wait in the batch's scratch file, not in memory. */
#pragma once

#include "worker/replay/play/pass.h"

struct against {
    struct play_context *context;
    const json_t *steps;
    struct against_step *states; /* One for each step. */
    size_t passes; /* How many have ended. An odd count means that the current pass is on the other image. */
    char *failure; /* Why a later pass did not get through. */
};

void against_open(struct against *against, struct play_context *context, const json_t *run);
void against_add(struct against *against, const struct step_end *end);
/* After each pass: how many steps the next must cover, or 0 if none is needed. */
size_t against_next_pass(struct against *against);
void against_conclude(struct against *against, json_t *outcome); /* Adds each step. */
void against_close(struct against *against);                     /* Also one that is all zeroes. */
