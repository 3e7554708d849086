/* Imports OpenAI chat messages, OpenAI Responses items and Anthropic messages. It finds the tool calls and their
 * answers, and passes them to transcript.c. */
#include <string.h>

#include "worker/replay/import/importers.h"

#define RESPONSES "openai-responses"
#define ANTHROPIC "anthropic"

static const char *const list_keys[] = {"messages", "input",        "items",   "output",
                                        "data",     "conversation", "history", "trajectory"};

static bool is_item_type(const json_t *item) {
    struct slice type = slice_of_value(value_get(item, "type"));
    return slice_ends(type, "_call") || slice_ends(type, "_call_output") || word_is_in(type.at, "message reasoning");
}

/* A choice of a chat completion, and a line of a coding agent's session log, hold their message. */
static const json_t *unwrap(const json_t *value) {
    if (value_get(value_get(value, "message"), "role"))
        return value_get(value, "message");
    return value_has_text(value, "type", "response_item") ? value_get(value, "payload") : value;
}

bool messages_is_one(const json_t *value) {
    value = unwrap(value);
    return value_get_text(value, "role") || is_item_type(value);
}

static void add_chat_call(struct import *import, const char *place, const json_t *call) {
    const json_t *custom = value_get(call, "custom"), *function = custom ? custom : value_get(call, "function");
    transcript_call(import, place, value_get_text(call, "id"), value_get_text(function, "name"),
                    value_get(function, custom ? "input" : "arguments"), custom != NULL);
}

static void add_anthropic_block(struct import *import, const char *place, const json_t *block) {
    struct slice type = slice_of_value(value_get(block, "type"));
    if (slice_ends(type, "tool_use")) {
        import->transcript.format = ANTHROPIC;
        transcript_call(import, place, value_get_text(block, "id"), value_get_text(block, "name"),
                        value_get(block, "input"), false);
    } else if (slice_ends(type, "tool_result")) {
        json_t *result = tool_output_read(value_get(block, "content"));
        if (value_get_flag(block, "is_error"))
            json_object_set_new(result, "failed", json_true());
        transcript_answer(import, value_get_text(block, "tool_use_id"), result);
    }
}

static void add_message(struct import *import, const char *place, const json_t *message) {
    const json_t *content = value_get(message, "content"), *calls = value_get(message, "tool_calls");
    const json_t *old_call = value_get(message, "function_call");
    if (value_has_text(message, "role", "tool") || value_has_text(message, "role", "function")) {
        transcript_answer(import, value_get_text(message, "tool_call_id"), tool_output_read(content));
        return;
    }
    if (calls && !json_is_array(calls))
        import_problem(import, import->line, "%s: `tool_calls` must be a list", place);
    for (size_t i = 0; i < json_array_size(calls); i++)
        add_chat_call(import, place, json_array_get(calls, i));
    if (old_call)
        transcript_call(import, place, NULL, value_get_text(old_call, "name"), value_get(old_call, "arguments"), false);
    for (size_t i = 0; i < json_array_size(content); i++)
        add_anthropic_block(import, place, json_array_get(content, i));
}

/* Each command is a step, and the answer has an entry for each. */
static void add_shell_call(struct import *import, const char *place, const char *id, const json_t *action) {
    const json_t *commands = value_get(action, "commands");
    for (size_t i = 0; !i || i < json_array_size(commands); i++)
        transcript_call(import, place, id, "shell", json_array_get(commands, i), true);
}

static void add_item(struct import *import, const char *place, const json_t *item) {
    const char *type = value_get_text(item, "type"), *name = value_get_text(item, "name");
    const char *id = value_get_text(item, value_get(item, "call_id") ? "call_id" : "id");
    const json_t *output = value_get(item, "output");
    if (strcmp(type, "shell_call_output") == 0) {
        for (size_t i = 0; i < json_array_size(output); i++)
            transcript_answer(import, id, tool_output_read(json_array_get(output, i)));
    } else if (slice_ends(slice_of(type), "_output")) {
        transcript_answer(import, id, tool_output_read(output));
    } else if (word_is_in(type, "function_call mcp_call")) {
        transcript_call(import, place, id, name, value_get(item, "arguments"), false);
        if (output)
            transcript_answer(import, id, tool_output_read(output));
    } else if (strcmp(type, "custom_tool_call") == 0) {
        transcript_call(import, place, id, name, value_get(item, "input"), true);
    } else if (strcmp(type, "code_interpreter_call") == 0) {
        /* The API leaves the outputs out unless they are asked for. */
        const json_t *outputs = value_get(item, "outputs");
        transcript_call(import, place, id, "python", value_get(item, "code"), true);
        transcript_answer(import, id, outputs ? tool_output_read(outputs) : must(json_object()));
    } else if (strcmp(type, "shell_call") == 0) {
        add_shell_call(import, place, id, value_get(item, "action"));
    } else if (strcmp(type, "local_shell_call") == 0) {
        transcript_call(import, place, id, "shell", value_get(item, "action"), false);
    } else {
        transcript_call(import, place, id, type, NULL, true);
    }
}

void messages_add(struct import *import, const json_t *message) {
    struct transcript *transcript = &import->transcript;
    message = unwrap(message);
    transcript->messages++;
    scoped_text char *place = transcript->loose && !transcript->array
                                  ? text_format("line %lld", (long long)import->line)
                                  : text_format("message %zu", transcript->messages);
    if (!json_is_object(message)) {
        import_problem(import, import->line, "%s is not a map", place);
    } else if (value_get(message, "role")) {
        add_message(import, place, message);
    } else if (is_item_type(message) && !word_is_in(value_get_text(message, "type"), "message reasoning")) {
        transcript->format = RESPONSES;
        add_item(import, place, message);
    }
}

static bool collect_list(json_t *messages, json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (messages_is_one(json_array_get(list, i)))
            return json_array_extend(messages, list) == 0;
    return false;
}

/* The lines of a batch file keep a request or a response under `body` or `params`. */
static void collect(json_t *messages, json_t *value) {
    static const char *const holders[] = {"request", "params", "body", "response", "result"};
    if (!value || collect_list(messages, value))
        return;
    if (messages_is_one(value)) {
        json_array_append(messages, value);
        return;
    }
    for (size_t i = 0; i < COUNT_OF(list_keys); i++)
        collect_list(messages, value_get(value, list_keys[i]));
    collect(messages, json_array_get(value_get(value, "choices"), 0));
    for (size_t i = 0; i < COUNT_OF(holders); i++)
        collect(messages, value_get(value, holders[i]));
}

bool messages_import(struct import *import, const json_t *value) {
    static const char *const name_keys[] = {"id",          "custom_id",  "run_id", "task_id",
                                            "instance_id", "session_id", "name"};
    scoped_json json_t *messages = must(json_array());
    collect(messages, (json_t *)value);
    if (!json_array_size(messages) && !json_is_array(value_get(value, "messages")))
        return false;
    const json_t *name = NULL;
    for (size_t i = 0; !name && i < COUNT_OF(name_keys); i++)
        name = value_get(value, name_keys[i]);
    bool chained =
        value_get(value, "previous_response_id") || value_get(value_get(value, "request"), "previous_response_id");
    if (!chained || !import->transcript.steps)
        transcript_open(import, name, NULL);
    for (size_t i = 0; i < json_array_size(messages); i++)
        messages_add(import, json_array_get(messages, i));
    return true;
}
