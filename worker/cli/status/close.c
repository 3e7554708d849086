/* `sandfleet status close` ends a session, whoever owns it. It looks up the session's user in Redis, and sends an
 * ordinary `close` job in that user's name. */
#include <string.h>

#include "common/base/utf8.h"
#include "common/view/view.h"
#include "common/wire/codec.h"
#include "worker/cli/answer.h"
#include "worker/cli/caller.h"
#include "worker/cli/status/status.h"
#include "worker/cli/terminal.h"

static json_t *find_session(const struct status_request *request, struct error *err) {
    const char *namespace = request->settings->namespaces.items[0];
    struct view *view = view_open(request->loop, request->settings->redis, err);
    if (!view)
        return NULL;
    struct answer answer = {0};
    view_session(view, namespace, request->operand, answer_value, &answer);
    scoped_json json_t *found = answer_await(&answer, request->loop, err);
    view_close(view);
    json_t *session = json_array_get(value_get(found, "sessions"), 0);
    if (found && !session)
        error_set(err, ERROR_GONE, "the namespace %s has no session \"%s\"", namespace, request->operand);
    return json_incref(session);
}

static void on_reply(void *answer, const struct client_reply *reply, const struct error *err) {
    if (err || reply->is_result)
        answer_value(answer, err ? NULL : reply->body, err);
}

/* Takes job. */
static json_t *call(const struct status_request *request, struct client *client, json_t *job, struct error *err) {
    scoped_buffer struct buffer bytes = {0};
    codec_encode(ENCODING_JSON, job, &bytes);
    json_decref(job);
    struct answer answer = {0};
    return client_submit(client, bytes.data, bytes.len, on_reply, &answer, err)
               ? answer_await(&answer, request->loop, err)
               : NULL;
}

static json_t *close_session(const struct status_request *request, struct client *client, const json_t *session,
                             struct error *err) {
    json_t *user = value_get(session, "user"), *running = value_get(session, "job");
    if (running && request->flags->force) {
        scoped_json json_t *cancelled =
            call(request, client, value_pack("{sssOsO*}", "op", "cancel", "target", running, "user", user), err);
        if (!cancelled)
            return NULL;
    } else if (running) {
        command_say("waiting for the session's job, which --force would cancel");
    }
    return call(request, client, value_pack("{sssssO*}", "op", "close", "session", request->operand, "user", user),
                err);
}

int status_close(const struct status_request *request, struct error *err) {
    struct settings *settings = request->settings;
    if (!settings->brokers || !settings->redis)
        return error_set(err, ERROR_INVALID, "this needs the fleet's %s", settings->brokers ? "--redis" : "--brokers");
    if (!utf8_is_valid(request->operand, strlen(request->operand)))
        return error_set(err, ERROR_INVALID, "a session's name is UTF-8");
    scoped_json json_t *session = find_session(request, err);
    struct client *client =
        session ? caller_open(request->loop, settings, (struct client_options){.wait_ms = request->flags->wait_ms}, err)
                : NULL;
    if (!client)
        return -1;
    scoped_json json_t *result = close_session(request, client, session, err);
    client_close(client);
    if (!result)
        return -1;
    const char *why = value_get_text(value_get(result, "error"), "message");
    if (!value_has_text(result, "status", "ok"))
        return error_set(err, ERROR_TRANSIENT, "the session was not closed: %s", why ? why : "no reason was given");
    scoped_buffer struct buffer out = {0};
    if (request->flags->json) {
        terminal_json(&out, result);
    } else {
        buffer_printf(&out, "Closed ");
        terminal_line(&out, request->operand);
    }
    return command_write(STDOUT_FILENO, out.data, out.len, err);
}
