/* schemas/job.schema.json says the same as these tables, and a test holds the two together. */
#include "common/wire/job/fields.h"

#include <string.h>
#include <strings.h>

#include "common/base/backend_table.h"
#include "common/base/base64.h"
#include "common/base/clock.h"
#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/settings.h"
#include "common/base/text.h"
#include "common/wire/attributes.h"
#include "common/wire/job/rules.h"

#define TOPIC_MAX_BYTES 249
#define TOPIC_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
#define ARGUMENT_MAX_BYTES 130000 /* Linux passes a program no string over 128 KiB. */
#define NUMBER_MAX 1e9
#define WAIT_MAX_S 300
#define TERMINAL_MAX_CELLS 10000
#define SIZE_MAX_BYTES 1e15
#define DEPTH_MAX 128

#define ALL_OPS (~0U)
#define CELLS (OP_BIT(OP_EXECUTE) | OP_BIT(OP_INVOKE))
#define BELOW_ROOT (OP_BIT(OP_READ_FILE) | OP_BIT(OP_DELETE_FILE) | OP_BIT(OP_MOVE_FILE))
#define ONE_FILE (BELOW_ROOT | OP_BIT(OP_STAT_FILE) | OP_BIT(OP_MAKE_FOLDER))
#define ONE_FOLDER (OP_BIT(OP_LIST_FILES) | OP_BIT(OP_WATCH))
#define FILE_OPS (ONE_FILE | ONE_FOLDER | OP_BIT(OP_WRITE_FILES))
#define STARTS_PROGRAM (OP_BIT(OP_SPAWN) | OP_BIT(OP_WATCH))
#define SETS_SESSION (OP_BIT(OP_OPEN) | OP_BIT(OP_UPDATE))
#define ON_INTERPRETER (OP_BIT(OP_START_INTERPRETER) | OP_BIT(OP_RESTART_INTERPRETER) | OP_BIT(OP_STOP_INTERPRETER))
#define PROGRAMS (OP_BIT(OP_COMMAND) | OP_BIT(OP_SPAWN))
#define ON_PROCESS .ops = OP_BIT(OP_PROCESS)
#define LEVEL_2 .is_level_2 = true
#define OPTIONAL(op) .ops = OP_BIT(op)
#define REQUIRED(op) .ops = OP_BIT(op), .required = OP_BIT(op)
#define NAME_SIZE .least = 1, .most = NAME_MAX_BYTES

static json_t *rule_checked(struct reading *reading, const struct field *field, json_t *value) {
    return json_incref(value);
}

static json_t *rule_version(struct reading *reading, const struct field *field, json_t *value) {
    if (json_number_value(value) != PROTOCOL_VERSION)
        return rule_refuse(reading, "unsupported protocol version; this worker speaks version %d", PROTOCOL_VERSION);
    return must(json_integer(PROTOCOL_VERSION));
}

static json_t *rule_reply_to(struct reading *reading, const struct field *field, json_t *value) {
    scoped_text char *topic = text_format("%s.replies", reading->namespace);
    const char *text = value_is_text(value) ? json_string_value(value) : "";
    size_t len = strlen(topic);
    if (strncmp(text, topic, len) != 0 || (text[len] && text[len] != '.'))
        return rule_refuse(reading, "must be %s or begin with \"%s.\"", topic, topic);
    if (strspn(text, TOPIC_CHARACTERS) != json_string_length(value) || strlen(text) > TOPIC_MAX_BYTES)
        return rule_refuse(reading, "must be a topic's name: at most %d letters, digits, ., _ and -", TOPIC_MAX_BYTES);
    return json_incref(value);
}

static json_t *rule_time(struct reading *reading, const struct field *field, json_t *value) {
    int64_t ms;
    const char *text = value_is_text(value) ? json_string_value(value) : "";
    if (!clock_parse(text, &ms) || strlen(text) != json_string_length(value))
        return rule_refuse(reading, "must be an RFC 3339 time with a zone, such as 2030-01-31T12:00:00Z");
    return json_incref(value);
}

/* Measures the depth by decoding the value, since an opaque map hides its depth. Each level takes at least a byte, so a
 * short value needs no decoding. */
static bool is_too_deep(const json_t *value) {
    scoped_buffer struct buffer wrapped = {0};
    for (int level = DATA_MAX_DEPTH; level < CODEC_MAX_DEPTH; level++)
        buffer_append(&wrapped, "\x91", 1); /* A list of one. */
    codec_encode(ENCODING_MSGPACK, value, &wrapped);
    if (wrapped.len <= CODEC_MAX_DEPTH)
        return false;
    scoped_json json_t *again = codec_decode(ENCODING_MSGPACK, wrapped.data, wrapped.len, &(struct error){0});
    return !again;
}

static json_t *rule_meta(struct reading *reading, const struct field *field, json_t *value) {
    size_t len;
    const char *bytes = value_bytes(value, &len);
    if (!json_is_object(value) && !(value_is_opaque(value) && codec_detect(bytes, len) == ENCODING_MSGPACK))
        return rule_refuse(reading, "must be a map");
    scoped_buffer struct buffer encoded = {0};
    codec_encode(reading->encoding, value, &encoded);
    if (encoded.len > META_MAX_BYTES)
        return rule_refuse(reading, "must take at most %d bytes, not %zu", META_MAX_BYTES, encoded.len);
    if (is_too_deep(value))
        return rule_refuse(reading, "must be nested at most %d levels deep", DATA_MAX_DEPTH);
    return json_incref(value);
}

static json_t *rule_language(struct reading *reading, const struct field *field, json_t *value) {
    static const char *const spellings[][4] = {
        {"python", "python3", "py"}, {"javascript", "js", "node", "nodejs"}, {"bash", "sh", "shell"}, {"r"}};
    const char *text = value_is_text(value) ? json_string_value(value) : "";
    bool handler = reading->op == OP_INVOKE;
    for (size_t i = 0; i < (handler ? 2 : COUNT_OF(spellings)); i++)
        for (size_t k = 0; k < COUNT_OF(*spellings) && spellings[i][k]; k++)
            if (strcasecmp(text, spellings[i][k]) == 0 && strlen(text) == json_string_length(value))
                return must(json_string_nocheck(spellings[i][0]));
    return rule_choice(
        reading, &(struct field){.choices = handler ? "python, javascript" : "python, bash, r, javascript"}, value);
}

static json_t *rule_bytes(struct reading *reading, const struct field *field, json_t *value) {
    if (reading->encoding == ENCODING_MSGPACK)
        return value_is_binary(value) ? json_incref(value) : rule_refuse(reading, "must be binary in MessagePack");
    scoped_buffer struct buffer bytes = {0};
    if (!value_is_text(value) || !base64_decode(&bytes, json_string_value(value), json_string_length(value)))
        return rule_refuse(reading, "must be base64 text in JSON");
    return value_binary(bytes.data, bytes.len);
}

/* JSON has no octal numbers, so "755" is taken too. */
static json_t *rule_mode(struct reading *reading, const struct field *field, json_t *value) {
    const char *text = value_is_text(value) ? json_string_value(value) : "";
    size_t len = json_string_length(value);
    if (strspn(text, "01234567") == len && (len == 3 || (len == 4 && *text == '0')))
        return must(json_integer(strtol(text, NULL, 8)));
    json_t *mode = rule_integer(reading, &(struct field){.most = 0777}, value);
    return mode ? mode : rule_refuse(reading, "must be 0 to 511, or octal text such as \"755\"");
}

static json_t *rule_new_file(struct reading *reading, const struct field *field, json_t *value) {
    scoped_json json_t *path = rule_file_path(reading, field, value);
    if (path && json_string_value(value)[json_string_length(value) - 1] == '/')
        return rule_refuse(reading, "must name a file, and so not end in /");
    return json_incref(path);
}

static json_t *rule_file(struct reading *reading, const struct field *field, json_t *value) {
    scoped_json json_t *file = rule_record(reading, field, value);
    if (file && !!value_get(file, "text") + !!value_get(file, "data") + !!value_get(file, "uri") != 1)
        return rule_refuse(reading, "must have exactly one of text, data and uri");
    return json_incref(file);
}

static json_t *rule_op_path(struct reading *reading, const struct field *field, json_t *value) {
    return (BELOW_ROOT & OP_BIT(reading->op) ? rule_file_path : rule_path)(reading, field, value);
}

static json_t *rule_workdir(struct reading *reading, const struct field *field, json_t *value) {
    if (value_is_text(value) && *json_string_value(value) != '/')
        return rule_refuse(reading, "must be an absolute path");
    return rule_path(reading, field, value);
}

static json_t *rule_host(struct reading *reading, const struct field *field, json_t *value) {
    struct host host;
    char normal[HOST_TEXT_SIZE];
    if (!value_is_text(value) || !host_parse_pattern(&host, json_string_value(value), json_string_length(value)))
        return rule_refuse(reading, "must be " HOST_PATTERN_FORMS);
    host_format(normal, &host);
    return must(json_string_nocheck(normal));
}

/* "TERM", "sigterm" and 15 all become 15. The numbers are the same on x86-64 and AArch64. */
static json_t *rule_signal(struct reading *reading, const struct field *field, json_t *value) {
    if (!value_is_text(value))
        return rule_integer(reading, &(struct field){.least = 1, .most = 64}, value);
    const char *text = json_string_value(value), *name = strncasecmp(text, "SIG", 3) == 0 ? text + 3 : text;
    for (int number = 1; number < 32 && strlen(text) == json_string_length(value); number++)
        if (strcasecmp(name, sigabbrev_np(number)) == 0)
            return must(json_integer(number));
    return rule_refuse(reading, "must be a signal's number, or a name such as TERM, not \"%.64s\"", text);
}

static json_t *rule_argv(struct reading *reading, const struct field *field, json_t *value) {
    if (value_equals_text(json_array_get(value, 0), ""))
        return rule_refuse(reading, "must begin with a program's name");
    return rule_list(reading, field, value);
}

static json_t *rule_set(struct reading *reading, const struct field *field, json_t *value) {
    scoped_json json_t *list = rule_list(reading, field, value);
    if (!list)
        return NULL;
    size_t count = json_array_size(list);
    const char **names = (const char **)memory_zeroed(count * sizeof *names);
    for (size_t i = 0; i < count; i++)
        names[i] = json_string_value(json_array_get(list, i));
    qsort((void *)names, count, sizeof *names, text_compare);
    json_t *set = must(json_array());
    for (size_t i = 0; i < count; i++)
        if (!i || strcmp(names[i], names[i - 1]) != 0)
            json_array_append_new(set, json_string_nocheck(names[i]));
    free((void *)names);
    return set;
}

static json_t *rule_distinct(struct reading *reading, const struct field *field, json_t *value) {
    scoped_json json_t *set = rule_set(reading, field, value);
    if (set && json_array_size(set) < json_array_size(value))
        return rule_refuse(reading, "must not repeat a name");
    return set ? json_incref(value) : NULL;
}

/* Text, or the shape of a reply's own `error`. */
static json_t *rule_tool_error(struct reading *reading, const struct field *field, json_t *value) {
    json_t *message = json_is_object(value) ? json_object_get(value, "message") : value;
    return value_is_text(message) ? json_incref(message)
                                  : rule_refuse(reading, "must be text, or a map with a text message");
}

static const struct field argument = {.rule = rule_text, .most = ARGUMENT_MAX_BYTES};
static const struct field pattern = {.rule = rule_text, .least = 1, .most = 1000};
static const struct field host_pattern = {.rule = rule_host};
static const struct field short_text = {.most = 4096};
static const struct field module = {.rule = rule_printable, NAME_SIZE};
static const struct field package = {.rule = rule_printable, .least = 1, .most = 256};
static const struct field session = {.rule = rule_name, NAME_SIZE};
static const struct field tool = {.rule = rule_identifier};

static const struct field file_fields[] = {
    {"path", rule_new_file, .required = ALL_OPS},
    {.name = "text", .rule = rule_any_text},
    {.name = "data", .rule = rule_bytes},
    {"uri", rule_printable, .least = 1, .most = 4096},
    {.name = "mode", .rule = rule_mode},
    {"attributes", rule_attributes, .most = ATTRIBUTES_MAX_COUNT, .inner = &short_text},
    {0},
};
static const struct field file = {.rule = rule_file, .inner = file_fields};

static const struct field terminal_fields[] = {
    {"rows", rule_integer, .required = ALL_OPS, .least = 1, .most = TERMINAL_MAX_CELLS},
    {"columns", rule_integer, .required = ALL_OPS, .least = 1, .most = TERMINAL_MAX_CELLS},
    {0},
};

static const struct field sandbox_fields[] = {
    {"backend", rule_choice, .choices = BACKEND_NAMES_WITH_COMMAS},
    {"image", rule_printable, .least = 1, .most = 512},
    {"memory_mb", rule_integer, .least = SANDBOX_MIN_MEMORY_MB, .most = NUMBER_MAX},
    {"cpus", rule_real, .least = SANDBOX_MIN_CPUS, .most = NUMBER_MAX},
    {"disk_mb", rule_integer, .least = 1, .most = NUMBER_MAX},
    {"max_processes", rule_integer, .least = 1, .most = NUMBER_MAX},
    {.name = "subprocesses", .rule = rule_flag},
    {.name = "network", .rule = rule_flag},
    {"hosts", rule_set, .most = HOSTS_MAX_COUNT, .inner = &host_pattern},
    {"idle_timeout_s", rule_real, .least = 0.001, .most = NUMBER_MAX},
    {.name = "durable", .rule = rule_flag},
    {"allowed_imports", rule_set, .most = 1000, .inner = &module},
    {.name = "filesystem", .rule = rule_flag},
    {.name = "writable", .rule = rule_flag},
    {.name = "workdir", .rule = rule_workdir},
    {"env", rule_variables, .most = 1000, .inner = &argument},
    {"run_as", rule_name, NAME_SIZE},
    {0},
};

static const struct field job_fields[] = {
    {"id", rule_name, .required = ALL_OPS, NAME_SIZE},
    {"session", rule_name, .required = OPS_THAT_NEED_SESSION, NAME_SIZE},
    {"code", rule_text, .ops = CELLS, .required = CELLS, .most = RECORD_MAX_BYTES},
    {.name = "v", .rule = rule_version},
    {.name = "op", .rule = rule_checked},
    {.name = "continues", .rule = rule_flag},
    {"if_lost", rule_choice, .choices = "fail, restart"},
    {"user", rule_name, NAME_SIZE},
    {.name = "reply_to", .rule = rule_reply_to},
    {"timeout_s", rule_real, .least = 0.001, .most = NUMBER_MAX},
    {.name = "expires_at", .rule = rule_time},
    {.name = "meta", .rule = rule_meta},
    {"sandbox", rule_record, .inner = sandbox_fields},

    {"language", rule_language, .ops = CELLS | OP_BIT(OP_START_INTERPRETER)},
    {"stdin", rule_any_text, .ops = OPS_THAT_RUN_CODE | OP_BIT(OP_PROCESS)},
    {"env", rule_variables, .ops = OPS_THAT_RUN_CODE | PROGRAMS, .most = 1000, .inner = &argument},
    {"files", rule_list, .ops = OPS_THAT_RUN_CODE | PROGRAMS | OP_BIT(OP_WRITE_FILES),
     .required = OP_BIT(OP_WRITE_FILES), .most = 1000, .inner = &file},
    {"globals", rule_data_map, .ops = CELLS},
    {"tools", rule_list, .ops = CELLS, .most = 1000, .inner = &tool},
    {"stream", rule_flag, .ops = OPS_THAT_RUN_CODE},
    {"handler", rule_printable, OPTIONAL(OP_INVOKE), NAME_SIZE},
    {"event", rule_data, OPTIONAL(OP_INVOKE)},
    {"context", rule_data_map, OPTIONAL(OP_INVOKE)},
    {"argv", rule_argv, .ops = PROGRAMS, .required = PROGRAMS, .least = 1, .most = 4096, .inner = &argument},
    {"packages", rule_list, REQUIRED(OP_INSTALL), .least = 1, .most = 100, .inner = &package},
    {"path", rule_op_path, .ops = ONE_FILE | ONE_FOLDER, .required = ONE_FILE},
    {"offset", rule_integer, OPTIONAL(OP_READ_FILE), .most = SIZE_MAX_BYTES},
    {"length", rule_integer, OPTIONAL(OP_READ_FILE), .most = SIZE_MAX_BYTES},
    {"recursive", rule_flag, .ops = ONE_FOLDER},
    {"limit", rule_integer, OPTIONAL(OP_HISTORY), .least = 1, .most = NUMBER_MAX},
    {"keep_files", rule_flag, OPTIONAL(OP_RESET)},
    {"into", rule_distinct, REQUIRED(OP_FORK), .least = 1, .most = 64, .inner = &session},
    {"target", rule_name, .ops = OPS_THAT_SIGNAL, .required = OPS_THAT_SIGNAL, NAME_SIZE},
    {"call", rule_name, REQUIRED(OP_TOOL_RESULT), NAME_SIZE},
    {"value", rule_data, OPTIONAL(OP_TOOL_RESULT)},
    {"error", rule_tool_error, OPTIONAL(OP_TOOL_RESULT)},

    {"cwd", rule_path, .ops = PROGRAMS | OP_BIT(OP_START_INTERPRETER), LEVEL_2},
    {"run_as", rule_name, .ops = PROGRAMS | FILE_OPS, NAME_SIZE, LEVEL_2},
    {"collect", rule_list, .ops = OPS_THAT_RUN_CODE, .most = 100, .inner = &pattern, LEVEL_2},
    {"stdin_path", rule_file_path, .ops = OPS_THAT_RUN_CODE, LEVEL_2},
    {"cpu_timeout_s", rule_real, .ops = OPS_THAT_RUN_CODE, .least = 0.001, .most = NUMBER_MAX, LEVEL_2},
    {"script", rule_flag, OPTIONAL(OP_EXECUTE), LEVEL_2},
    {"concurrent", rule_flag, .ops = FILE_OPS | OP_BIT(OP_SPAWN) | OP_BIT(OP_LIST_INTERPRETERS), LEVEL_2},
    {"process", rule_name, .ops = STARTS_PROGRAM | OP_BIT(OP_PROCESS), NAME_SIZE},
    {"pid", rule_integer, ON_PROCESS, .least = 1, .most = NUMBER_MAX},
    {"kill_after_s", rule_real, .ops = STARTS_PROGRAM, .least = 0.001, .most = NUMBER_MAX},
    {"hold_output_s", rule_real, OPTIONAL(OP_SPAWN), .most = NUMBER_MAX},
    {"allow_setsid", rule_flag, OPTIONAL(OP_SPAWN)},
    {"terminal", rule_record, .ops = OP_BIT(OP_SPAWN) | OP_BIT(OP_PROCESS), .inner = terminal_fields},
    {"data", rule_bytes, ON_PROCESS},
    {"stdin_offset", rule_integer, ON_PROCESS, .most = SIZE_MAX_BYTES},
    {"close_stdin", rule_flag, .ops = OP_BIT(OP_SPAWN) | OP_BIT(OP_PROCESS)},
    {"signal", rule_signal, ON_PROCESS},
    {"stdout_offset", rule_integer, ON_PROCESS, .most = SIZE_MAX_BYTES},
    {"stderr_offset", rule_integer, ON_PROCESS, .most = SIZE_MAX_BYTES},
    {"wait_s", rule_real, ON_PROCESS, .most = WAIT_MAX_S},

    {"if_suspended", rule_choice, .choices = "restore, fail", LEVEL_2},
    {"labels", rule_labels, .ops = SETS_SESSION | OP_BIT(OP_SPAWN), .most = LABELS_MAX_COUNT, .inner = &short_text,
     LEVEL_2},
    {"deadline_s", rule_real, .ops = SETS_SESSION, .most = NUMBER_MAX, LEVEL_2},
    {"extend_only", rule_flag, .ops = SETS_SESSION, LEVEL_2},
    {"on_deadline", rule_choice, .ops = SETS_SESSION, .choices = "close, suspend", LEVEL_2},
    {"owner", rule_name, .ops = FILE_OPS, NAME_SIZE, LEVEL_2},
    {"details", rule_flag, .ops = ONE_FOLDER | OP_BIT(OP_WRITE_FILES), LEVEL_2},
    {"depth", rule_integer, OPTIONAL(OP_LIST_FILES), .least = 1, .most = DEPTH_MAX, LEVEL_2},
    {"mode", rule_mode, OPTIONAL(OP_MAKE_FOLDER)},
    {"to", rule_file_path, REQUIRED(OP_MOVE_FILE)},
    {"interpreter", rule_name, .ops = OP_BIT(OP_EXECUTE) | ON_INTERPRETER, .required = ON_INTERPRETER, NAME_SIZE,
     LEVEL_2},
    {0},
};

static void set_default(json_t *body, const char *name, const char *text) {
    if (!json_object_get(body, name))
        json_object_set_new_nocheck(body, name, must(json_string_nocheck(text)));
}

int job_fields_normalise(json_t *body, enum op op, enum encoding encoding, const char *namespace, struct error *err) {
    struct reading reading = {.op = op, .encoding = encoding, .namespace = namespace, .err = err};
    scoped_json json_t *checked = rule_record(&reading, &(struct field){.inner = job_fields}, body);
    if (!checked)
        return error_wrap(err, "%s", reading.where);
    if (value_get(body, "value") && value_get(body, "error"))
        return error_set(err, ERROR_INVALID, "error: must not come with a value");
    if (value_get(body, "stdin") && (value_get(body, "data") || value_get(body, "stdin_path")))
        return error_set(err, ERROR_INVALID, "%s: must not come with stdin", op == OP_PROCESS ? "data" : "stdin_path");
    if (op == OP_PROCESS && !value_get(body, "process") && !value_get(body, "pid"))
        return error_set(err, ERROR_INVALID, "process: is required, unless there is a pid");
    if (value_get(body, "interpreter") && value_get_flag(body, "script"))
        return error_set(err, ERROR_INVALID, "script: must not come with an interpreter");
    if (value_get_flag(body, "concurrent") && !value_get(body, "session"))
        return error_set(err, ERROR_INVALID, "concurrent: needs a session");
    if (value_get_flag(body, "continues") && !value_get(body, "session") && !op_traits(op)->signal)
        return error_set(err, ERROR_INVALID, "continues: needs a session");
    for (size_t i = 0; i < json_array_size(value_get(body, "into")); i++)
        if (json_equal(json_array_get(value_get(body, "into"), i), value_get(body, "session")))
            return error_set(err, ERROR_INVALID, "into[%zu]: must not be the session itself", i);
    set_default(body, "op", op_name(op));
    if (op == OP_START_INTERPRETER || (CELLS & OP_BIT(op) && !value_get(body, "interpreter")))
        set_default(body, "language", "python");
    if (ONE_FOLDER & OP_BIT(op))
        set_default(body, "path", ".");
    if (STARTS_PROGRAM & OP_BIT(op))
        set_default(body, "process", value_get_text(body, "id"));
    return 0;
}

bool job_fields_are_level_2(const json_t *body) {
    const char *name;
    const json_t *value;
    json_object_foreach ((json_t *)body, name, value)
        if (rule_find(job_fields, name, strlen(name))->is_level_2 && !json_is_false(value))
            return true;
    for (size_t i = 0; i < json_array_size(value_get(body, "files")); i++)
        if (value_get(json_array_get(value_get(body, "files"), i), "attributes"))
            return true;
    return false;
}

int job_field_normalise(json_t *body, const char *name, enum encoding encoding, const char *namespace,
                        struct error *err) {
    struct reading reading = {.encoding = encoding, .namespace = namespace, .err = err};
    const struct field *field = rule_find(job_fields, name, strlen(name));
    if (json_object_set_new_nocheck(body, name, field->rule(&reading, field, json_object_get(body, name))) < 0)
        return error_wrap(err, "%s", name);
    return 0;
}

bool job_field_is_content(const char *name, const json_t *value) {
    rule_fn *rule = rule_find(job_fields, name, strlen(name))->rule;
    if (rule == rule_reply_to || rule == rule_meta || rule == rule_time || rule == rule_version)
        return false;
    return rule == rule_flag ? json_is_true(value) : strcmp(name, "if_lost") != 0 || !value_equals_text(value, "fail");
}
