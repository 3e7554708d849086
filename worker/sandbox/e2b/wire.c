#include "worker/sandbox/e2b/wire.h"

#include <string.h>

#include "common/base/base64.h"
#include "common/base/memory.h"
#include "common/net/http/http.h"
#include "common/wire/connect.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"

/* The SDKs reach these domains' sandboxes through one host, so that connections serve them all. */
static const char *const shared_host_domains[] = {"e2b.app", "e2b.dev", "e2b.pro"};

static bool is_set(const char *text) {
    return text && *text;
}

static bool consists_of(const char *text, const char *characters, size_t max_len) {
    size_t len = strspn(text, characters);
    return len > 0 && len <= max_len && text[len] == '\0';
}

static bool is_visible_ascii(const char *text) {
    while (*text > ' ' && *text < 0x7f)
        text++;
    return *text == '\0';
}

static bool is_domain(const char *text) {
    return consists_of(text, NAME_CHARACTERS ".:", 253);
}

bool e2b_handle_is_valid(const char *handle) {
    return handle && consists_of(handle, NAME_CHARACTERS, 127);
}

static int read_url(char **url, const char *name, const char *text, struct error *err) {
    if (!is_set(text))
        return 0;
    size_t scheme = strncmp(text, "https://", 8) == 0 ? 8 : strncmp(text, "http://", 7) == 0 ? 7 : 0;
    if (!scheme || !text[scheme] || text[scheme] == '/' || !is_visible_ascii(text) || strpbrk(text, "?#"))
        return error_set(err, ERROR_INVALID, "%s must be an http or https URL with no query", name);
    size_t len = strlen(text);
    while (text[len - 1] == '/')
        len--;
    *url = memory_copy(text, len);
    return 0;
}

int e2b_account_read(struct e2b_account *account, const struct e2b_variables *variables, struct error *err) {
    *account = (struct e2b_account){0};
    if (!is_set(variables->api_key))
        return error_set(err, ERROR_INVALID, "E2B_API_KEY is not set");
    if (!is_visible_ascii(variables->api_key))
        return error_set(err, ERROR_INVALID, "E2B_API_KEY holds a space, a line break or another stray character");
    if (is_set(variables->domain) && !is_domain(variables->domain))
        return error_set(err, ERROR_INVALID, "E2B_DOMAIN must be a bare domain, such as e2b.app");
    account->key = text_copy(variables->api_key);
    account->domain = text_copy(is_set(variables->domain) ? variables->domain : "e2b.app");
    if (read_url(&account->api_url, "E2B_API_URL", variables->api_url, err) < 0 ||
        read_url(&account->sandbox_url, "E2B_SANDBOX_URL", variables->sandbox_url, err) < 0)
        return -1;
    if (!account->api_url)
        account->api_url = text_format("https://api.%s", account->domain);
    return 0;
}

void e2b_account_free(struct e2b_account *account) {
    free(account->key);
    free(account->domain);
    free(account->api_url);
    free(account->sandbox_url);
}

char *e2b_envd_url(const struct e2b_account *account, const char *handle, const char *domain) {
    if (!e2b_handle_is_valid(handle))
        return NULL;
    if (account->sandbox_url)
        return text_copy(account->sandbox_url);
    if (!is_set(domain))
        domain = account->domain;
    for (size_t i = 0; i < COUNT_OF(shared_host_domains); i++)
        if (strcmp(domain, shared_host_domains[i]) == 0)
            return text_format("https://sandbox.%s", domain);
    return is_domain(domain) ? text_format("https://" E2B_ENVD_PORT "-%s.%s", handle, domain) : NULL;
}

static void escape_twice(struct buffer *out, const char *text) {
    scoped_buffer struct buffer at_most_once = {0};
    http_escape(&at_most_once, text, NULL);
    http_escape(out, at_most_once.data, NULL);
}

/* The server decodes each key and value three times. */
void e2b_metadata_query(struct buffer *out, const json_t *metadata) {
    scoped_buffer struct buffer pairs = {0};
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)metadata, key, value) {
        if (pairs.len)
            buffer_append(&pairs, "&", 1);
        escape_twice(&pairs, key);
        buffer_append(&pairs, "=", 1);
        escape_twice(&pairs, json_string_value(value));
    }
    http_escape(out, pairs.len ? pairs.data : "", NULL);
}

static void read_closing(const json_t *message, struct e2b_event *event) {
    const json_t *error = value_get(message, "error");
    const char *code = value_get_text(error, "code"), *text = value_get_text(error, "message");
    event->kind = E2B_EVENT_CLOSE;
    if (error)
        buffer_printf(&event->bytes, "%s: %s", code ? code : "unknown", text ? text : "no message");
}

static int read_output(const json_t *data, struct e2b_event *event, struct error *err) {
    const json_t *out = value_get(data, "stdout"), *text = out ? out : value_get(data, "stderr");
    if (!text)
        return 0;
    event->kind = out ? E2B_EVENT_STDOUT : E2B_EVENT_STDERR;
    if (value_is_text(text) && base64_decode(&event->bytes, json_string_value(text), json_string_length(text)))
        return 0;
    buffer_free(&event->bytes);
    return error_set(err, ERROR_TRANSIENT, "output is not base64");
}

/* Protocol buffers leave out zero and false, so a process that succeeds has no exitCode. */
static int read_event(const json_t *body, struct e2b_event *event, struct error *err) {
    const json_t *start = value_get(body, "start"), *end = value_get(body, "end");
    if (start) {
        event->kind = E2B_EVENT_START;
        event->number = value_get_int(start, "pid", 0);
        return event->number > 0 ? 0 : error_set(err, ERROR_TRANSIENT, "a start event has no pid");
    }
    if (end) {
        event->kind = E2B_EVENT_END;
        event->number = value_get_flag(end, "exited") ? value_get_int(end, "exitCode", 0) : -1;
        return 0;
    }
    return read_output(value_get(body, "data"), event, err);
}

int e2b_event_decode(struct buffer *in, struct e2b_event *event, struct error *err) {
    *event = (struct e2b_event){0};
    struct connect_frame frame;
    int found = connect_frame_read(&frame, in->data, in->len, E2B_MAX_FRAME_BYTES, err);
    if (found < 0)
        err->kind = ERROR_TRANSIENT;
    if (found <= 0)
        return found;
    scoped_json json_t *message = frame.message;
    buffer_consume(in, frame.len);
    if (frame.closing)
        read_closing(message, event);
    else if (read_event(value_get(message, "event"), event, err) < 0)
        return -1;
    return 1;
}
