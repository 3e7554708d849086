/* The guest's event loop. It accepts connections from workers, lets the one with the highest epoch own the sandbox,
 * and passes that one's frames to the job and to the checkpoint transfer. The owner and any observer may also run
 * concurrent jobs and open channels. */
#pragma once

#include "worker/guest/config.h"

/* Runs the sandbox until its time is up. Fails only if it cannot start. */
int serve(const struct config *given, struct error *err);
/* Tells the owner, if there is one, why the guest is about to exit. It waits until that has been sent. */
void serve_report_defect(const char *message);
