/* Serves /openapi.json. It builds the job's and the reply's schemas into the OpenAPI description, so that a client
 * needs no other file. */
#include <string.h>

#include "common/base/embedded.h"
#include "worker/gateway/request.h"

#define SCHEMAS "#/components/schemas/"

EMBEDDED(openapi_json);
EMBEDDED(job_schema_json);
EMBEDDED(reply_schema_json);

/* Each reference that begins with `from` begins with `to` instead. */
static void move_references(json_t *node, const char *from, const char *to) { // NOLINT(misc-no-recursion)
    const char *key, *target = value_get_text(node, "$ref");
    if (target && strncmp(target, from, strlen(from)) == 0)
        json_object_set_new(node, "$ref", json_sprintf("%s%s", to, target + strlen(from)));
    size_t i;
    json_t *child;
    json_object_foreach (node, key, child)
        move_references(child, from, to);
    json_array_foreach (node, i, child)
        move_references(child, from, to);
}

static json_t *build_in(json_t *description, const char *name, const char *text) {
    json_t *schema = must(json_loads(text, 0, NULL));
    scoped_text char *place = text_format(SCHEMAS "%s", name);
    scoped_text char *file = text_format("%s#", value_get_text(schema, "$id"));
    json_object_del(schema, "$id");
    json_object_del(schema, "$schema");
    move_references(schema, "#", place);
    move_references(description, file, place);
    json_object_set_new(value_get(value_get(description, "components"), "schemas"), name, schema);
    return schema;
}

static void build(const struct gateway *gateway, struct buffer *out) {
    scoped_json json_t *description = must(json_loads(openapi_json, 0, NULL));
    build_in(description, "Result", reply_schema_json);
    json_t *job = build_in(description, "Job", job_schema_json), *fields = value_get(job, "properties");
    json_object_del(job, "required");
    json_object_del(value_get(fields, "id"), "type");
    json_object_set_new(fields, "reply_to", value_pack("{ss}", "type", "null"));
    if (gateway->keys->count) /* The first alternative is no key at all. */
        json_array_remove(value_get(description, "security"), 0);
    else
        json_object_set_new(description, "security", json_array());
    codec_encode(ENCODING_JSON, description, out);
}

void route_description(struct request *request) {
    struct buffer *text = &request->gateway->description;
    if (!text->len)
        build(request->gateway, text);
    exchange_respond(request->exchange, 200, JSON_TYPE, text->data, text->len);
}
