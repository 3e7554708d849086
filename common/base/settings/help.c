/* Writes the settings table out as a command's --help, and as the Markdown table in docs/operating/configuration.md. */
#include <string.h>

#include "common/base/memory.h"
#include "common/base/settings/value.h"

enum { HELP_COLUMN = 34, HELP_WIDTH = 100 };

static void append_flag(struct buffer *out, const struct setting *row) {
    static const char *const operands[] = {
        [SETTING_TEXT] = "TEXT",     [SETTING_INTEGER] = "N",     [SETTING_REAL] = "NUMBER",
        [SETTING_DURATION] = "TIME", [SETTING_LIST] = "TEXT,...", [SETTING_PAIRS] = "NAME=VALUE",
        [SETTING_TEXTS] = "TEXT",
    };
    const char *operand = row->operand ? row->operand : row->choices ? row->choices : operands[row->kind];
    if (row->letter)
        buffer_printf(out, "-%c, ", row->letter);
    buffer_printf(out, "--%s%s%s", row->flag, operand ? " " : "", operand ? operand : "");
}

/* Fills lines from `indent` to HELP_WIDTH. The current line holds `column` characters already. */
static void append_wrapped(struct buffer *out, const char *text, size_t column, size_t indent) {
    for (bool first = true; *text; first = false) {
        size_t len = strcspn(text, " ");
        if (first ? column + 2 > indent : column + 1 + len > HELP_WIDTH) {
            buffer_append(out, "\n", 1);
            column = 0;
        }
        size_t gap = column < indent ? indent - column : 1;
        buffer_printf(out, "%*s%.*s", (int)gap, "", (int)len, text);
        column += gap + len;
        text += len + (text[len] == ' ');
    }
    buffer_append(out, "\n", 1);
}

static void append_row(struct buffer *out, const struct setting *row) {
    size_t start = out->len;
    buffer_append(out, "  ", 2);
    append_flag(out, row);
    scoped_text char *text = row->initial ? text_format("%s (%s)", row->help, row->initial) : text_copy(row->help);
    append_wrapped(out, text, out->len - start, HELP_COLUMN);
}

static bool is_hidden(const struct command_line *line, const struct setting *row) {
    for (size_t i = 0; i < line->own_count; i++)
        if (strcmp(line->own[i].flag, row->flag) == 0)
            return true;
    return !(row->commands & line->command);
}

void settings_help(const struct command_line *line, struct buffer *out) {
    buffer_printf(out, "Usage: %s\n\n%s\n\nOptions:\n", line->usage, line->summary);
    for (size_t i = 0; i < line->own_count; i++)
        append_row(out, &line->own[i]);
    append_row(out, &(struct setting){"help", SETTING_FLAG, .help = "Show this help", .letter = 'h'});
    buffer_printf(out, "\nSettings, with their defaults. Each is also a variable: --pool-size is SANDFLEET_POOL_SIZE.\n"
                       "A TIME is 500ms, 30s, 5m, 1h, 7d or a number of seconds.\n");
    for (size_t i = 0; i < settings_count; i++)
        if (!is_hidden(line, &settings_table[i]))
            append_row(out, &settings_table[i]);
}

void settings_markdown(struct buffer *out) {
    buffer_printf(out, "| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n");
    for (const struct setting *row = settings_table; row < settings_table + settings_count; row++) {
        scoped_buffer struct buffer flag = {0};
        append_flag(&flag, row);
        buffer_printf(out, "| `");
        for (size_t i = 0; i < flag.len; i++)
            buffer_printf(out, "%s%c", flag.data[i] == '|' ? "\\" : "", flag.data[i]);
        char variable[SETTING_VARIABLE_SIZE];
        setting_variable(row, variable);
        buffer_printf(out, "` | `%s`", variable);
        if (row->alias)
            buffer_printf(out, ", `%s`%s", row->alias, row->alias_in_kb ? " (in KB)" : "");
        const char *quote = row->initial ? "`" : "";
        buffer_printf(out, " | %s%s%s | %s |\n", quote, row->initial ? row->initial : "", quote, row->help);
    }
}
