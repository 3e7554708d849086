/* Sends UBSan's report to the worker before the guest exits. Only a sanitized build has this file. No backend passes on
 * a running guest's stderr, so without it a report would look like any other lost sandbox. */
#include <stdio.h>

#include "worker/guest/server/serve.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming): UBSan's. */
void __ubsan_get_current_report_data(const char **kind, const char **message, const char **file, unsigned *line,
                                     unsigned *column, char **address);
void __ubsan_on_report(void);

void __ubsan_on_report(void) {
    const char *kind, *message, *file;
    unsigned line, column;
    char *address, text[400];
    __ubsan_get_current_report_data(&kind, &message, &file, &line, &column, &address);
    (void)snprintf(text, sizeof text, "%s:%u:%u: runtime error: %s", file, line, column, message);
    serve_report_defect(text);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming) */
