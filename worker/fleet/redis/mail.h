/* Messages between workers, over Redis channels. Each is only a hint and may be lost, so whoever waits for one also
 * asks Redis again. task/tasks.c and capacity/placement.c read them. */
#pragma once

#include "worker/fleet/tenant.h"

/* Adds the channels that a worker subscribes to: for each namespace, its own and the one that all workers share. */
void mail_channels(const struct settings *settings, const char *worker_id, struct text_list *channels);
bool mail_is_for(const struct tenant *tenant, const char *channel);
void mail_send(const struct tenant *tenant, const char *member, json_t *message); /* Takes message. */
