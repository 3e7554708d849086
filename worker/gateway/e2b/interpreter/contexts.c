/* The code interpreter's contexts, which are a session's interpreters. A language's default context has its name. */
#include <strings.h>

#include "common/base/random.h"
#include "worker/gateway/e2b/routes.h"

const char *e2b_language_of(struct request *request, const json_t *body) {
    static const char *const spellings[][2] = {
        {"python", "python"}, {"javascript", "javascript"}, {"js", "javascript"}, {"bash", "bash"}, {"r", "r"}};
    const char *language = value_get(body, "language") ? value_get_text(body, "language") : "python";
    for (size_t i = 0; language && i < COUNT_OF(spellings); i++)
        if (strcasecmp(language, spellings[i][0]) == 0)
            return spellings[i][1];
    exchange_fail(request->exchange, language ? 501 : 400, "NotOffered",
                  "language: sandfleet runs python, javascript, r and bash, and does not offer '%.50s'",
                  language ? language : "");
    return NULL;
}

static json_t *context_of(const json_t *interpreter) {
    return value_pack("{sO?sO?sO?}", "id", value_get(interpreter, "interpreter"), "language",
                      value_get(interpreter, "language"), "cwd", value_get(interpreter, "cwd"));
}

static void on_started(struct request *request, const struct client_reply *result) {
    if (!e2b_refuse_failure(request, result))
        e2b_answer(request, context_of(value_get(result->body, "value")));
}

static void create(struct request *request, json_t *body) {
    const char *language = e2b_language_of(request, body);
    if (!language)
        return;
    char name[33];
    random_hex(name, sizeof name - 1);
    e2b_submit(request,
               value_pack("{sssssssO*}", "op", "start_interpreter", "interpreter", name, "language", language, "cwd",
                          value_get(body, "cwd")),
               on_started);
}

void e2b_route_create_context(struct request *request) {
    e2b_read(request, create);
}

static void answer_list(struct request *request, json_t *interpreters) {
    json_t *contexts = must(json_array()), *interpreter;
    size_t i;
    json_array_foreach (interpreters, i, interpreter)
        json_array_append_new(contexts, context_of(interpreter));
    e2b_answer(request, contexts);
}

void e2b_route_list_contexts(struct request *request) {
    e2b_submit_for_value(request, value_pack("{sssb}", "op", "list_interpreters", "concurrent", true), answer_list);
}

void e2b_route_restart_context(struct request *request) {
    e2b_submit(request, value_pack("{ssss}", "op", "restart_interpreter", "interpreter", request->name),
               e2b_answer_nothing);
}

void e2b_route_remove_context(struct request *request) {
    e2b_submit(request, value_pack("{ssss}", "op", "stop_interpreter", "interpreter", request->name),
               e2b_answer_nothing);
}
