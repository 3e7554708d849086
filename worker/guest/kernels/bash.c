#include "worker/guest/kernels/bash.h"

#include <string.h>

#include "common/wire/codec.h"
#include "worker/guest/io.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

static bool is_name(const char *text) {
    return *text && !(*text >= '0' && *text <= '9') && !text[strspn(text, NAME_CHARACTERS)];
}

int bash_check(const json_t *job, struct error *err) {
    if (json_array_size(value_get(job, "tools")))
        return error_set(err, ERROR_INVALID, "tools: a bash cell cannot call tools");
    for (size_t i = 0; i < 2; i++) {
        const char *name, *field = i ? "globals" : "env";
        json_t *value;
        json_object_foreach (value_get(job, field), name, value)
            if (!is_name(name))
                return error_set(err, ERROR_INVALID, "%s: '%.100s' cannot name a variable in bash", field, name);
    }
    return 0;
}

/* Appends a value as one quoted shell word: text unchanged, null as an empty word, and anything else as JSON. Escapes
 * keep the word on one line, in any locale. */
static void append_word(struct buffer *out, const json_t *value) {
    scoped_buffer struct buffer json = {0};
    size_t len;
    const char *bytes = value_bytes(value, &len);
    if (!bytes && !json_is_null(value)) {
        codec_encode(ENCODING_JSON, value, &json);
        bytes = json.data;
        len = json.len;
    }
    buffer_printf(out, "$'");
    for (size_t i = 0; i < len; i++) {
        unsigned char byte = (unsigned char)bytes[i];
        if (byte >= ' ' && byte <= '~' && byte != '\'' && byte != '\\')
            buffer_append(out, &byte, 1);
        else if (byte)
            buffer_printf(out, "\\x%02x", byte);
    }
    buffer_printf(out, "'");
}

static void append_variables(struct buffer *out, const char *command, json_t *variables) {
    const char *name;
    json_t *value;
    json_object_foreach (variables, name, value) {
        buffer_printf(out, "%s %s ", command, name);
        append_word(out, value);
        buffer_printf(out, " 2>&252; ");
    }
}

/* True only if every line ends in CRLF. If some end in a bare LF, a carriage return is probably deliberate. */
static bool has_windows_line_ends(const char *code) {
    for (const char *end = code; (end = strchr(end, '\n')); end++)
        if (end == code || end[-1] != '\r')
            return false;
    return true;
}

int bash_store_cell(int fd, const json_t *message) {
    const char *code = value_get_text(message, "code") ? value_get_text(message, "code") : "";
    if (strncmp(code, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        code += strlen(BYTE_ORDER_MARK);
    if (!strchr(code, '\r') || !has_windows_line_ends(code))
        return io_replace(fd, code, strlen(code));
    scoped_buffer struct buffer text = {0};
    for (; *code; code++)
        buffer_append(&text, code, code[0] != '\r' || code[1] != '\n');
    return io_replace(fd, text.data, text.len);
}

/* A checkpoint is a script. It is sourced at the top level, where `declare` makes globals. `||` keeps `set -e` from
 * ending the shell. */
static void append_checkpoint(const json_t *message, struct buffer *out) {
    scoped_buffer struct buffer path = {0};
    append_word(&path, value_get(message, "path"));
    long long count = value_get_int(message, "count", 0);
    if (value_has_text(message, "type", "save"))
        buffer_printf(out, "_sf_save %lld %s || builtin true\n", count, path.data);
    else
        buffer_printf(out, "_sf_may_load %s && . %s </dev/null || builtin true\n_sf_end_load %lld\n", path.data,
                      path.data, count);
}

void bash_encode(const json_t *message, struct buffer *out) {
    /* A writable sandbox sources ~/.bashrc, as an interactive shell would. Without PS1, many such files return at
     * once. */
    if (value_has_text(message, "type", "setup") && value_get_flag(value_get(message, "options"), "writable"))
        buffer_printf(out, "[[ -r ~/.bashrc ]] && { PS1='$ '; . ~/.bashrc; set +eu; unset PS1; } </dev/null\n");
    if (value_has_text(message, "type", "setup"))
        buffer_printf(out, ". \"$SANDFLEET_DRIVERS/checkpoint.sh\"; . \"$SANDFLEET_DRIVERS/cells.sh\"\n");
    if (value_has_text(message, "type", "save") || value_has_text(message, "type", "load"))
        append_checkpoint(message, out);
    if (!value_has_text(message, "type", "execute"))
        return;
    buffer_printf(out, "_sf_in %lld;", (long long)value_get_int(message, "count", 0));
    if (value_get_text(message, "code") && strstr(value_get_text(message, "code"), "BASH_SOURCE"))
        buffer_printf(out, "_sf_as_script;");
    append_variables(out, "_sf_global", value_get(message, "globals"));
    append_variables(out, "_sf_env", value_get(message, "env"));
    /* A job with no input gets /dev/null. If stdin were an empty file, programs such as ripgrep would search it instead
     * of the folder. */
    buffer_printf(out, ". /dev/fd/253 <%s >&251 2>&252;_sf_out\n_sf_end\n_sf_end\n",
                  value_get_flag(message, "stdin") ? "&250" : "/dev/null");
}
