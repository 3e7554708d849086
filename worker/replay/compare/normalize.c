/* Puts text in the normal form of rules.h. It removes what changes from run to run without being behaviour: colours,
 * addresses, the frames of tracebacks, the noise of noise.c, and what --ignore matches. */
#include <ctype.h>
#include <string.h>

#include "worker/replay/compare/rules.h"

#define HEADER "Traceback (most recent call last)"
#define HEX DIGITS "abcdefABCDEF"
#define ADDRESS_MIN_DIGITS 6

void rules_strip_colours(struct slice text, struct buffer *out) {
    for (const char *escape; (escape = slice_find(text, "\x1b["));) {
        struct slice before = slice_before(text, escape), rest = slice_from(text, before.len + 2);
        bool is_mode = slice_take(&rest, "?");
        slice_take_any(&rest, DIGITS ";");
        bool is_colour = is_mode ? slice_take(&rest, "h") || slice_take(&rest, "l")
                                 : slice_take(&rest, "m") || slice_take(&rest, "K") || slice_take(&rest, "A");
        buffer_append(out, text.at, is_colour ? before.len : text.len - rest.len);
        text = rest;
    }
    slice_append(out, text);
}

/* The exception that a line such as `json.JSONDecodeError: ...` names, without its module; otherwise empty. */
static struct slice exception_of(struct slice line) {
    struct slice rest = line = slice_trim_end(line);
    while (slice_take_any(&rest, NAME_CHARACTERS) && slice_take(&rest, "<locals>"))
        continue;
    struct slice name = slice_before(line, rest.len && *rest.at != ':' ? line.at : rest.at);
    const char *dot = memrchr(name.at, '.', name.len);
    return dot ? slice_after(name, dot, 1) : name;
}

/* IPython names the exception in the header, so even one that was cut short has a name. */
static struct slice take_ipython_traceback(struct slice *text) {
    struct slice rest = *text, line, name;
    if (slice_take_any(&rest, "-"))
        slice_take_any(&rest, "\r\n");
    if (!slice_next_line(&rest, &line) || !slice_ends(slice_trim_end(line), " " HEADER))
        return slice_of("");
    name = line;
    slice_take_any(&line, NAME_CHARACTERS);
    name = exception_of(slice_before(name, line.at));
    while (name.len && slice_next_line(&rest, &line) && !slice_equals(exception_of(line), name))
        continue;
    *text = name.len ? rest : *text;
    return name;
}

/* A SyntaxError's traceback has no header line. *searched marks how far earlier calls have scanned, so that no text is
 * scanned twice. */
static struct slice take_python_traceback(struct slice *text, const char **searched) {
    struct slice rest = *text, line;
    if (text->at < *searched || !(slice_starts(rest, HEADER ":") || slice_starts(rest, "  File \"") ||
                                  slice_starts(rest, "  Cell In[") || slice_starts(rest, "  Input In [")))
        return slice_of("");
    slice_next_line(&rest, &line);
    while (slice_next_line(&rest, &line) && (!slice_trim_end(line).len || *line.at == ' '))
        continue;
    struct slice name = exception_of(line);
    *searched = line.at;
    *text = name.len ? rest : *text;
    return name;
}

static void remove_matches(const regex_t *pattern, struct buffer *line) {
    struct buffer kept = {0};
    struct slice all = slice_of_buffer(line);
    size_t copied = 0;
    for (size_t from = 0; from < all.len;) {
        regmatch_t match = {(regoff_t)from, (regoff_t)all.len};
        if (regexec(pattern, all.at, 1, &match, REG_STARTEND))
            break;
        buffer_append(&kept, all.at + copied, (size_t)match.rm_so - copied);
        copied = (size_t)match.rm_eo;
        from = copied + (match.rm_so == match.rm_eo);
    }
    slice_append(&kept, slice_from(all, copied));
    buffer_free(line);
    *line = kept;
}

/* Only where a repr has one: other hexadecimal numbers are results. */
static void append_without_addresses(struct buffer *out, struct slice line) {
    for (const char *mark; (mark = slice_find(line, "0x"));) {
        struct slice before = slice_before(line, mark), rest = slice_from(line, before.len + 2), digits = rest;
        slice_take_any(&rest, HEX);
        bool is_address =
            digits.len - rest.len >= ADDRESS_MIN_DIGITS && (slice_ends(before, " at ") || slice_starts(rest, ">"));
        slice_append(out, is_address ? before : slice_before(line, rest.at));
        buffer_printf(out, "%s", is_address ? "0x..." : "");
        line = rest;
    }
    slice_append(out, line);
}

/* From `PATH:LINE: SomeWarning: ...`, leaves what follows the place. */
static bool take_warning_place(struct slice *line) {
    const char *mark = slice_find(*line, "Warning: ");
    const char *space = mark ? memrchr(line->at, ' ', slice_before(*line, mark).len) : NULL;
    struct slice place = slice_before(*line, space ? space : line->at);
    if (place.len < 3 || place.at[place.len - 1] != ':' || !isdigit((unsigned char)place.at[place.len - 2]))
        return false;
    *line = slice_from(*line, place.len + 1);
    return true;
}

static bool take_prompt(struct slice *line) {
    struct slice rest = *line;
    if (!slice_take(&rest, "Out[") || !slice_take_any(&rest, DIGITS) || !slice_take(&rest, "]:"))
        return false;
    slice_take(&rest, " ");
    *line = rest;
    return true;
}

/* A carriage return starts the line again, as progress bars use it. */
static struct slice last_drawn(struct slice line) {
    line = slice_trim_end(line);
    const char *start = memrchr(line.at, '\r', line.len);
    return start ? slice_after(line, start, 1) : line;
}

/* A line that the rules leave blank is dropped whole. */
static void append_line(const struct rules *rules, struct slice line, struct slice following, bool ends,
                        struct buffer *out) {
    bool was_blank = !slice_trim_end(line).len;
    scoped_buffer struct buffer kept = {0}, quiet = {0};
    if (!rules->strict)
        take_prompt(&line);
    if (rules->pattern_count) {
        slice_append(&kept, rules->strict ? line : slice_trim_end(line));
        for (size_t i = 0; i < rules->pattern_count; i++)
            remove_matches(&rules->patterns[i], &kept);
        line = slice_of_buffer(&kept);
    }
    if (!rules->strict) {
        rules_remove_noise(slice_trim_end(line), following, &quiet);
        line = slice_of_buffer(&quiet);
    }
    if (was_blank ? !rules->strict && rules_is_blank_noise(following) : !slice_trim_end(line).len)
        return;
    if (rules->strict)
        slice_append(out, line);
    else
        append_without_addresses(out, slice_trim_end(line));
    buffer_append(out, "\n", ends);
}

static void normalize_loosely(const struct rules *rules, struct slice rest, struct buffer *out) {
    const char *searched = rest.at;
    size_t last_traceback = SIZE_MAX;
    bool chained = false;
    while (rest.len) {
        struct slice line, name = take_ipython_traceback(&rest);
        name = name.len ? name : take_python_traceback(&rest, &searched);
        if (name.len) { /* Of a chain, only the last exception stays. */
            slice_cut_buffer(out, chained ? last_traceback : SIZE_MAX);
            last_traceback = out->len;
            chained = false;
            buffer_printf(out, RULES_RAISED "%.*s\n", (int)name.len, name.at);
            continue;
        }
        slice_next_line(&rest, &line);
        if (slice_trim_end(line).len)
            chained = slice_starts(line, "During handling of the above exception") ||
                      slice_starts(line, "The above exception was the direct cause");
        if (take_warning_place(&line) && slice_starts(rest, "  ")) /* The source line that it quotes. */
            slice_next_line(&rest, &(struct slice){0});
        append_line(rules, last_drawn(line), rest, true, out);
    }
}

void rules_normalize(const struct rules *rules, struct slice text, struct buffer *out) {
    if (rules->strict) {
        bool ends = slice_ends(text, "\n");
        for (struct slice line; slice_next_line(&text, &line);)
            append_line(rules, line, text, text.len || ends, out);
        return;
    }
    scoped_buffer struct buffer plain = {0}, normal = {0};
    rules_strip_colours(text, &plain);
    normalize_loosely(rules, slice_of_buffer(&plain), &normal);
    slice_append_line(out, slice_trim_end(slice_of_buffer(&normal)));
}
