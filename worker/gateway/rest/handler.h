/* Tells whether Python code defines a handler. The execute_code route uses it to choose between invoking the code
 * and running it as a cell. No I/O. */
#pragma once

#include <stdbool.h>

/* Whether Python code has, at its top level, `def handler(`, `async def handler(` or `handler = lambda`. */
bool handler_is_defined(const char *code);
