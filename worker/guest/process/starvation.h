/* Keeps code from taking the guest's share of the processor.
 *
 * The guest and the code share one CPU quota. Beside hundreds of busy processes, a search of the workspace would take
 * the guest minutes, and its worker would give the sandbox up. So the guest compares the time that it spends working
 * with the processor time that it gets, and lowers the priority of such a crowd. The state is global. */
#pragma once

/* The loop calls these after and before it waits, so that only the time in between counts as work. */
void starvation_begin_work(void);
void starvation_end_work(void);
void starvation_check(void); /* For each round of a loop that can be long. It rarely makes a system call. */
