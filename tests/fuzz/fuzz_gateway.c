/* Any text, as a file of keys, as Python that may define a handler, as a signed uri and as a tool's arguments. */
#include <assert.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/gateway/mcp/tools.h"
#include "worker/gateway/rest/handler.h"
#include "worker/gateway/scope.h"

static void read_as_uri(const char *text) {
    static const struct identity alice = {.user = "alice", .secret = {1}}, bob = {.user = "bob", .secret = {2}};
    scoped_text char *given = scope_sign_uri(&alice, text);
    scoped_text char *opened = scope_verify_uri(&alice, given);
    assert(opened && strcmp(opened, text) == 0);
    assert(!scope_verify_uri(&bob, given) && !scope_verify_uri(&bob, text));
}

static void read_as_arguments(const uint8_t *data, size_t size) {
    struct error err;
    scoped_json json_t *arguments = codec_decode(ENCODING_JSON, data, size, &err);
    scoped_json json_t *tools = json_is_object(arguments) ? mcp_tools_list() : NULL;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        scoped_json json_t *job = mcp_tools_job(value_get_text(json_array_get(tools, i), "name"), arguments, "s", &err);
        assert(job ? value_get(job, "session") && value_get(job, "op") : err.kind == ERROR_INVALID);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_text char *text = memory_copy(data, size);
    struct keys keys = {0};
    keys_add_lines(&keys, text, &(struct error){0});
    for (size_t i = 0; i < keys.count; i++)
        assert(namespace_is_valid(keys.items[i].identity.namespace) && !strpbrk(keys.items[i].identity.user, "/#:"));
    keys_free(&keys);
    assert(!handler_is_defined(text) || strstr(text, "handler"));
    read_as_uri(text);
    read_as_arguments(data, size);
    return 0;
}
