/* On gVisor a template is a snapshot of a sandbox whose Python has imported --preload, and which has run no job.
 * Restoring it is much faster than those imports. There is one for each namespace and set of options. It is taken of
 * the first sandbox that has them, and stays on this machine. Each call blocks; any thread. */
#pragma once

#include "common/base/text_list.h"
#include "worker/sandbox/local/machine.h"
#include "worker/sandbox/local/plan.h"

struct gvisor_templates *gvisor_templates_open(const struct text_list *preload); /* Borrows preload. */
void gvisor_templates_close(void *templates);

/* As gvisor_start(), but from a template where one can serve. */
int gvisor_templates_start(struct gvisor_templates *all, const struct local_machine *machine,
                           const struct local_plan *plan, struct error *err);
