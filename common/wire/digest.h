/* SHA-256 as hexadecimal text, which identifies a job's content and names cached and stored files. */
#pragma once

#include <stddef.h>

void digest_sha256_hex(char out[65], const void *bytes, size_t len);
