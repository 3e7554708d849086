#include "worker/fleet/forward/activity.h"

#include "common/base/clock.h"
#include "worker/fleet/redis/call.h"

void activity_add(json_t **report, const char *session, const char *sandbox_id, int64_t traffic_at_ms) {
    if (!*report)
        *report = must(json_object());
    if (traffic_at_ms > value_get_int(value_get(*report, sandbox_id), "traffic_at_ms", -1))
        json_object_set_new(*report, sandbox_id,
                            value_pack("{sssssbsI}", "session", session, "sandbox", sandbox_id, "traffic",
                                       traffic_at_ms > 0, "traffic_at_ms", (json_int_t)traffic_at_ms));
}

/* The next report makes up for one that is lost. */
static void on_noted(void *arg, const struct script_reply *reply, const struct error *err) {}

void activity_send(json_t **report, const struct tenant *tenant) {
    if (!*report)
        return;
    scoped_json json_t *open = must(json_array());
    const char *sandbox_id;
    json_t *entry;
    json_object_foreach (*report, sandbox_id, entry)
        json_array_append(open, entry);
    json_decref(*report);
    *report = NULL;
    if (script_can_call(tenant))
        script_call(tenant, SCRIPT_FORWARD,
                    value_pack("{sOsisI}", "open", open, "hold_ms", ACTIVITY_HOLD_MS, "sent_at_ms",
                               (json_int_t)clock_steady_ms()),
                    NULL, 0, on_noted, NULL);
}
