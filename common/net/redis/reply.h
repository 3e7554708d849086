/* Reads what Redis says about itself: refusals, redirects, a cluster's nodes and INFO. It does no I/O, and takes a
 * reply of any shape. */
#pragma once

#include <hiredis/hiredis.h>

#include "common/base/value.h"
#include "common/net/redis/url.h"

bool redis_is_error(const redisReply *reply, const char *prefix);
/* Describes an error without any password that it repeats. ERROR_INVALID if the login or the database is wrong. */
void redis_read_refusal(const redisReply *reply, struct error *err);
/* Whether the error says that the server does not serve those keys now: it is a replica, or the slot is elsewhere,
 * moving or down. If so, err is set. */
bool redis_read_not_served(const redisReply *reply, struct error *err);

/* Whether the reply is a MOVED that names a node. On entry *address is the node that replied, and on success it is the
 * node named. */
bool redis_read_moved(const redisReply *reply, struct redis_address *address);
/* Gives how many distinct nodes of a reply to CLUSTER SLOTS it has put in `nodes`. */
size_t redis_read_nodes(const redisReply *reply, const struct redis_address *sender, struct redis_address *nodes,
                        size_t most);
bool redis_read_address(const redisReply *reply, struct redis_address *address); /* Sentinel's [host, port]. */
const char *redis_read_member(const redisReply *reply, const char *name); /* Of [name, text, ...]; "" if absent. */

json_t *redis_read_info(const redisReply *reply); /* A map of texts. NULL unless the reply is text. */
int redis_info_replicas(const json_t *info);      /* Those that have finished their first copy. */
/* Whether the server's policy lets it evict keys. If so, why is set. */
bool redis_info_may_evict(const json_t *info, struct error *why);
