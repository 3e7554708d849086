/* The sandbox options of a run that is being replayed. A log may ask for options that the fleet does not allow, and a
 * step may show that the run needs a writable sandbox. Either changes the options, and the run starts again. No I/O. */
#pragma once

#include "worker/replay/play/pass.h"

struct sandbox_options {
    json_t *steps;       /* Borrowed. */
    json_t *stated;      /* The options that each job states. */
    json_t *optional;    /* Those of them that may be given up. */
    bool tried_writable; /* Also set if the run must not try a writable sandbox. */
    struct buffer note;  /* What was given up, for the reader. */
};

/* If the fleet refuses the run's folder, its steps are changed to name the workspace in its place. */
void sandbox_options_open(struct sandbox_options *options, const json_t *run, const struct replay_options *replay);
bool sandbox_options_revise(struct sandbox_options *options,
                            const struct step_end *end); /* Whether the options have changed. */
void sandbox_options_close(struct sandbox_options *options);
