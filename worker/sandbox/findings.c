#include "worker/sandbox/findings.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

void findings_add(const struct findings *findings, const char *check, enum verdict verdict, const char *remedy,
                  const char *format, ...) {
    assert((remedy != NULL) == (verdict >= VERDICT_WARN));
    char detail[1024];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(detail, sizeof detail, format, args);
    va_end(args);
    findings->take(findings->arg, check, verdict, remedy, detail);
}
