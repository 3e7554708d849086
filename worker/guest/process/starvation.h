/* Keeps code from taking the guest's share of the processor. The guest and the code share one CPU quota. Beside
 * hundreds of busy processes, a search of the workspace would take the guest minutes, and its worker would give the
 * sandbox up. So the guest compares the time that it spends working with the processor time that it gets, and lowers
 * the priority of such a crowd. A small quota or a large workdir can still make one turn of the loop long, so this
 * module also makes the guest tell its worker that it is alive. The state is global. */
#pragma once

/* The loop calls these after and before it waits, so that only the time in between counts as work.
 * `still_working` is called from starvation_check(), about once a second for as long as that work goes on. */
void starvation_begin_work(void (*still_working)(void));
void starvation_end_work(void);
void starvation_check(void); /* For each round of a loop that can be long. It rarely makes a system call. */
