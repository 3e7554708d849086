/* This process's limit on open files. The usual soft limit of 1,024 is for programs that call select(), and is too low
 * for a server that keeps a connection for each session. */
#pragma once

#include <stdint.h>

int64_t file_limit_hard(void);
int64_t file_limit_raise(void); /* To the hard limit, which it returns. Call it before any thread may fork. */
void file_limit_restore(void);  /* For a child, between fork and exec. It takes no lock and allocates nothing. */
