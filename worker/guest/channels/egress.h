/* The guest's part in the proxy of a sandbox with `hosts`: the listener on loopback, the variables that lead programs
 * to it, and the record of what the worker has let through or refused. The worker makes every decision. The record is
 * kept here so that it outlives the worker. */
#pragma once

#include "worker/guest/process/sandbox.h"

/* At the first hello. Returns the listening socket, or -1 if the sandbox has no `hosts` or it fails. */
int egress_open(struct sandbox *sandbox, const json_t *hello);

void egress_note_reached(const char *host);
void egress_note_refused(const char *host);
void egress_begin_job(void);
/* Moves the record into a result. A concurrent job gets it only while there is no current one. */
void egress_report(json_t *result, bool concurrent);
