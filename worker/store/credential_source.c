#include "worker/store/credential_source.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <string.h>

#include "common/base/clock.h"
#include "common/base/environment.h"
#include "common/base/memory.h"
#include "common/base/random.h"
#include "common/base/text.h"
#include "common/base/value.h"
#include "common/net/http/http.h"
#include "worker/offload/fetch.h"
#include "worker/store/xml.h"

#define TOKEN_MAX_BYTES (32 * KIB)
#define ANSWER_MAX_BYTES (64 * KIB)
#define REQUEST_MAX_MS 10000
#define ECS_HOST "169.254.170.2"
#define RELATIVE_URI "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"
#define FULL_URI "AWS_CONTAINER_CREDENTIALS_FULL_URI"

const char *credential_source_name(const struct credential_source *source) {
    static const char *const names[] = {[SOURCE_VARIABLES] = "AWS_ACCESS_KEY_ID",
                                        [SOURCE_WEB_IDENTITY] = "web identity",
                                        [SOURCE_PROFILE] = "the AWS profile",
                                        [SOURCE_CONTAINER] = "the container endpoint"};
    return names[source->kind];
}

/* Loopback, or the agent of ECS or of EKS Pod Identity. */
static bool is_container_host(const char *origin) {
    static const char *const hosts[] = {"localhost", "[::1]", ECS_HOST, "169.254.170.23", "[fd00:ec2::23]"};
    const char *start = strstr(origin, "://") + 3;
    scoped_text char *host = memory_copy(start, *start == '[' ? strcspn(start, "]") + 1 : strcspn(start, ":"));
    for (size_t i = 0; i < COUNT_OF(hosts); i++)
        if (strcmp(host, hosts[i]) == 0)
            return true;
    unsigned char address[4];
    return inet_pton(AF_INET, host, address) == 1 && address[0] == 127;
}

char *credential_container_url(const char *relative, const char *full, struct error *err) {
    if (relative && *relative == '/')
        return text_format("http://" ECS_HOST "%s", relative);
    scoped_text char *origin = relative ? NULL : url_origin(full);
    if (origin && (text_after(origin, "https:") || is_container_host(origin)))
        return text_copy(full);
    error_set(err, ERROR_INVALID, "%s",
              relative ? RELATIVE_URI " must begin with a slash"
                       : FULL_URI " must be an https URL, or an http one of loopback or of the ECS or EKS agent");
    return NULL;
}

char *credential_sts_url(const char *region) {
    return text_format("https://sts.%s.amazonaws.com%s/", region, text_after(region, "cn-") ? ".cn" : "");
}

static int find_web_identity(struct credential_source *source, const struct aws_config *config, struct error *err) {
    source->kind = SOURCE_WEB_IDENTITY;
    source->role = aws_setting("AWS_ROLE_ARN", NULL, "role_arn");
    source->session = aws_setting("AWS_ROLE_SESSION_NAME", NULL, "role_session_name");
    source->url = aws_setting("AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL", "endpoint_url");
    text_replace(&source->ca_file, config->ca_file);
    if (!source->session) {
        char suffix[9];
        random_hex(suffix, sizeof suffix - 1);
        source->session = text_format("sandfleet-%s", suffix);
    }
    if (!source->url)
        source->url = credential_sts_url(config->region);
    scoped_text char *origin = url_origin(source->url);
    if (!origin)
        return error_set(err, ERROR_INVALID, "AWS_ENDPOINT_URL_STS must be http[s]://HOST[:PORT][/PATH]");
    return source->role ? 0 : error_set(err, ERROR_INVALID, "AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN");
}

static int find_container(struct credential_source *source, const struct aws_config *config, struct error *err) {
    source->kind = SOURCE_CONTAINER;
    text_replace(&source->ca_file, config->ca_file);
    text_replace(&source->token_file, env_get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"));
    text_replace(&source->token, env_get("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
    source->url = credential_container_url(env_get(RELATIVE_URI), env_get(FULL_URI), err);
    return source->url ? 0 : -1;
}

static bool profile_has(const char *key) {
    scoped_text char *value = aws_profile_get(key);
    return value;
}

int credential_source_find(struct credential_source *source, const struct aws_config *config, struct error *err) {
    *source = (struct credential_source){.kind = SOURCE_VARIABLES};
    if (env_get("AWS_ACCESS_KEY_ID"))
        return 0;
    source->kind = SOURCE_PROFILE;
    if (profile_has("aws_access_key_id")) /* Before a web identity, unlike the SDKs: release 0.1.0 used these keys. */
        return 0;
    if ((source->token_file = aws_setting("AWS_WEB_IDENTITY_TOKEN_FILE", NULL, "web_identity_token_file")))
        return find_web_identity(source, config, err);
    /* Refuse these settings. If we ignored them, the worker would use another identity than the AWS tools do. */
    static const char *const unsupported[] = {"role_arn", "credential_process", "sso_session", "sso_start_url"};
    for (size_t i = 0; i < COUNT_OF(unsupported); i++)
        if (profile_has(unsupported[i]))
            return error_set(err, ERROR_INVALID,
                             "the AWS profile gets its credentials by %s, which is not supported: give it keys or a "
                             "web_identity_token_file",
                             unsupported[i]);
    if (env_get(RELATIVE_URI) || env_get(FULL_URI))
        return find_container(source, config, err);
    return error_set(err, ERROR_INVALID,
                     "S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, an AWS_PROFILE that has both, "
                     "AWS_WEB_IDENTITY_TOKEN_FILE or " FULL_URI ". An instance's own role is never used");
}

void credential_source_clear(struct credential_source *source) {
    free(source->url);
    free(source->ca_file);
    free(source->token_file);
    free(source->token);
    free(source->role);
    free(source->session);
}

/* The value is sent in an HTTP header, so it must be safe there. */
static bool is_one_word(const char *text) {
    while (text && *text > ' ' && *text < 0x7F)
        text++;
    return !text || !*text;
}

/* Clears them if they are of no use. */
static int check_keys(struct aws_credentials *keys, const char *const names[3], struct error *err) {
    const char *const values[] = {keys->key_id, keys->secret, keys->token};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        bool missing = values[i] ? !*values[i] : i < 2;
        if (!missing && (i == 1 || is_one_word(values[i])))
            continue;
        aws_credentials_clear(keys);
        return error_set(err, ERROR_SYSTEM, "%s %s", names[i],
                         missing ? "is missing" : "holds a space, a line break or a character that is not ASCII");
    }
    return 0;
}

static char *copy_or_null(const char *text) {
    return text && *text ? text_copy(text) : NULL;
}

static char *answer_field(const struct buffer *xml, const json_t *json, const char *name) {
    return xml ? xml_find(xml, name) : copy_or_null(value_get_text(json, name));
}

int credential_answer_parse(enum source_kind kind, const struct buffer *answer, struct aws_credentials *keys,
                            int64_t *expires_ms, struct error *err) {
    const struct buffer *xml = kind == SOURCE_WEB_IDENTITY ? answer : NULL;
    scoped_json json_t *json = xml ? NULL : json_loadb(answer->data, answer->len, 0, NULL);
    const char *const names[] = {"AccessKeyId", "SecretAccessKey", xml ? "SessionToken" : "Token"};
    *keys = (struct aws_credentials){answer_field(xml, json, names[0]), answer_field(xml, json, names[1]),
                                     answer_field(xml, json, names[2])};
    if (check_keys(keys, names, err) < 0)
        return error_wrap(err, "in its answer");
    scoped_text char *expiration = answer_field(xml, json, "Expiration");
    *expires_ms = CREDENTIALS_NO_EXPIRY;
    if (!expiration || clock_parse(expiration, expires_ms))
        return 0;
    aws_credentials_clear(keys);
    return error_set(err, ERROR_SYSTEM, "in its answer: Expiration is not an RFC 3339 time");
}

/* Leaves it empty if the source has none. */
static int read_token(const struct credential_source *source, struct buffer *token, struct error *err) {
    const char *name = source->kind == SOURCE_WEB_IDENTITY ? "AWS_WEB_IDENTITY_TOKEN_FILE"
                       : source->token_file                ? "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"
                                                           : "AWS_CONTAINER_AUTHORIZATION_TOKEN";
    buffer_printf(token, "%s", source->token && !source->token_file ? source->token : "");
    scoped_fd int fd = source->token_file ? open(source->token_file, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (source->token_file && fd < 0)
        return error_errno(err, "open %s", name);
    if (fd >= 0 && files_read(fd, 0, TOKEN_MAX_BYTES + 1, token, err) < 0)
        return error_wrap(err, "%s", name);
    if (token->len > TOKEN_MAX_BYTES)
        return error_set(err, ERROR_SYSTEM, "%s is over %zu bytes", name, TOKEN_MAX_BYTES);
    while (token->len && strchr(" \r\n", token->data[token->len - 1]))
        token->data[--token->len] = '\0';
    if (source->token_file && !token->len)
        return error_set(err, ERROR_SYSTEM, "%s is empty", name);
    return strcspn(token->data, "\r\n") == token->len ? 0 : error_set(err, ERROR_SYSTEM, "%s is not one line", name);
}

static void add_parameter(struct buffer *form, const char *name, const char *value) {
    buffer_printf(form, "&%s=", name);
    http_escape(form, value, "");
}

/* Only the error's code is passed on: the rest of an answer may quote the token. */
static int refusal(const struct fetch *fetch, struct error *err) {
    scoped_text char *code = xml_error_code(&fetch->body);
    bool passing = fetch->status >= 500 || fetch->status == 429 || strcmp(code, "Throttling") == 0 ||
                   strcmp(code, "IDPCommunicationError") == 0;
    return error_set(err, passing ? ERROR_TRANSIENT : ERROR_SYSTEM, "the server answered %ld%s%s", fetch->status,
                     *code ? " " : "", code);
}

static int ask(const struct credential_source *source, const atomic_bool *abandon, struct aws_credentials *keys,
               int64_t *lifetime_ms, struct error *err) {
    scoped_buffer struct buffer token = {0}, form = {0};
    if (read_token(source, &token, err) < 0)
        return -1;
    scoped_fetch struct fetch fetch = {.url = source->url,
                                       .ca_file = source->ca_file,
                                       .max_bytes = ANSWER_MAX_BYTES,
                                       .max_ms = REQUEST_MAX_MS,
                                       .no_proxy = source->kind == SOURCE_CONTAINER,
                                       .abandon = abandon};
    if (source->kind == SOURCE_WEB_IDENTITY) {
        buffer_printf(&form, "Action=AssumeRoleWithWebIdentity&Version=2011-06-15");
        add_parameter(&form, "RoleArn", source->role);
        add_parameter(&form, "RoleSessionName", source->session);
        add_parameter(&form, "WebIdentityToken", token.data);
        fetch.form = form.data;
    } else if (token.len) {
        scoped_text char *header = text_format("Authorization: %s", token.data);
        fetch.headers = must(curl_slist_append(NULL, header));
    }
    if (fetch_perform(&fetch, err) < 0) {
        err->kind = err->kind == ERROR_INVALID ? ERROR_SYSTEM : err->kind; /* No job is at fault. */
        return -1;
    }
    if (fetch.status != 200)
        return refusal(&fetch, err);
    int64_t expires_ms = 0;
    if (credential_answer_parse(source->kind, &fetch.body, keys, &expires_ms, err) < 0)
        return -1;
    if (expires_ms == CREDENTIALS_NO_EXPIRY)
        return 0;
    /* By the server's clock, which also set the expiry. Its header is in whole seconds, rounded down. */
    *lifetime_ms = expires_ms - fetch_header_time_ms("date", clock_wall_ms()) - 1000;
    if (*lifetime_ms > 0)
        return 0;
    aws_credentials_clear(keys);
    return error_set(err, ERROR_TRANSIENT, "the server gave credentials that have expired");
}

int credential_source_read(const struct credential_source *source, const atomic_bool *abandon,
                           struct aws_credentials *keys, int64_t *lifetime_ms, struct error *err) {
    static const char *const variables[] = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"};
    static const char *const entries[] = {"aws_access_key_id", "aws_secret_access_key", "aws_session_token"};
    *lifetime_ms = CREDENTIALS_NO_EXPIRY;
    if (source->kind == SOURCE_VARIABLES) {
        *keys = (struct aws_credentials){copy_or_null(env_get(variables[0])), copy_or_null(env_get(variables[1])),
                                         copy_or_null(env_get(variables[2]))};
        return check_keys(keys, variables, err);
    }
    if (source->kind == SOURCE_PROFILE)
        *keys = (struct aws_credentials){aws_profile_get(entries[0]), aws_profile_get(entries[1]),
                                         aws_profile_get(entries[2])};
    int result = source->url ? ask(source, abandon, keys, lifetime_ms, err) : check_keys(keys, entries, err);
    return result < 0 ? error_wrap(err, "get S3's credentials from %s", credential_source_name(source)) : 0;
}
