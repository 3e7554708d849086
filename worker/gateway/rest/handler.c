#include "worker/gateway/rest/handler.h"

#include <ctype.h>
#include <string.h>

static bool is_in_word(char c) {
    return isalnum((unsigned char)c) || c == '_' || (unsigned char)c > 127;
}

/* Moves past the token and the blanks after it, if it is next. */
static bool take(const char **at, const char *token) {
    size_t len = strlen(token);
    if (strncmp(*at, token, len) != 0 || (is_in_word(*token) && is_in_word((*at)[len])))
        return false;
    *at += len + strspn(*at + len, " \t");
    return true;
}

/* Any other assignment is more likely `handler = logging.StreamHandler()`. */
static bool defines(const char *line) {
    if (take(&line, "handler"))
        return take(&line, "=") && take(&line, "lambda");
    take(&line, "async");
    return take(&line, "def") && take(&line, "handler") && (*line == '(' || *line == '[');
}

static const char *skip_string(const char *at) {
    const char quotes[] = {*at, *at, *at};
    size_t len = strncmp(at, quotes, 3) == 0 ? 3 : 1;
    for (at += len; *at && strncmp(at, quotes, len) != 0; at++)
        at += *at == '\\' && at[1];
    return *at ? at + len : at;
}

bool handler_is_defined(const char *code) {
    int depth = 0;
    for (const char *at = code; *at;) {
        if (!depth && (at == code || at[-1] == '\n') && defines(at))
            return true;
        depth += (strchr("([{", *at) != NULL) - (strchr(")]}", *at) != NULL);
        at = *at == '"' || *at == '\'' ? skip_string(at) : *at == '#' ? at + strcspn(at, "\n") : at + 1;
    }
    return false;
}
