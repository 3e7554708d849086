/* Random bytes from the kernel, for ids, tokens and the jitter of retries. */
#pragma once

#include <stddef.h>

void random_bytes(void *out, size_t len);  /* Unguessable. At most 256. */
void random_hex(char *out, size_t digits); /* An even number, at most 64, and then a NUL. */
