#include "worker/fleet/redis/stored.h"

#include <stdio.h>

#include "common/base/backend_table.h"
#include "common/base/memory.h"

char *stored_text(const json_t *value) {
    return must(json_dumps(value, JSON_COMPACT | JSON_SORT_KEYS));
}

json_t *stored_value(const char *text) {
    json_t *value = text ? json_loads(text, 0, NULL) : NULL;
    return value ? value : must(json_object());
}

char *stored_ref_text(const struct sandbox_ref *ref) {
    scoped_json json_t *value = value_pack("{ssssssssss}", "id", ref->id, "backend", ref->backend, "site", ref->site,
                                           "address", ref->address, "handle", ref->handle);
    if (backend_table_has_snapshots(ref->backend)) /* For the scripts, which know no backend. */
        json_object_set_new(value, "snapshots", json_true());
    return stored_text(value);
}

static void copy_field(char *out, size_t size, const json_t *value, const char *key) {
    const char *text = value_get_text(value, key);
    (void)snprintf(out, size, "%s", text ? text : "");
}

struct sandbox_ref stored_ref(const char *text) {
    scoped_json json_t *value = stored_value(text);
    struct sandbox_ref ref;
    copy_field(ref.id, sizeof ref.id, value, "id");
    copy_field(ref.backend, sizeof ref.backend, value, "backend");
    copy_field(ref.site, sizeof ref.site, value, "site");
    copy_field(ref.address, sizeof ref.address, value, "address");
    copy_field(ref.handle, sizeof ref.handle, value, "handle");
    return ref;
}
