#include "worker/fleet/task/session_changes.h"

#include "common/base/memory.h"
#include "worker/fleet/redis/stored.h"

/* The labels go as JSON, because Lua's MessagePack would drop the nulls that remove some. */
json_t *session_changes_of(const struct job *job) {
    if (job->op != OP_OPEN && job->op != OP_UPDATE)
        return NULL;
    const json_t *labels = value_get(job->body, "labels"), *deadline_s = value_get(job->body, "deadline_s");
    scoped_text char *text = labels ? stored_text(labels) : NULL;
    double seconds = json_number_value(deadline_s);
    scoped_json json_t *changes =
        value_pack("{ss*so*sO*sO*}", "labels", text, "deadline_ms",
                   deadline_s ? json_integer(seconds > 0 && seconds < 0.001 ? 1 : (json_int_t)(seconds * 1000)) : NULL,
                   "extend_only", deadline_s ? value_get(job->body, "extend_only") : NULL, "on_deadline",
                   value_get(job->body, "on_deadline"));
    return json_object_size(changes) ? json_incref(changes) : NULL;
}
