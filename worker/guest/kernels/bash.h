/* Turns the guest's messages into shell commands, because the bash kernel is a plain shell and reads no JSON. The
 * commands call the functions in kernels/bash. The kernel answers in JSON like any other. */
#pragma once

#include "common/base/buffer.h"
#include "common/base/value.h"

/* Writes the message's code to the kernel's cell file, without a byte order mark or Windows line endings. Fails with
 * errno. */
int bash_store_cell(int fd, const json_t *message);
/* Appends the commands for a `setup` or an `execute`, whose code must be in the kernel's cell file by then. */
void bash_encode(const json_t *message, struct buffer *out);
/* Fails for a job that asks for what a shell cannot do. */
int bash_check(const json_t *job, struct error *err);
