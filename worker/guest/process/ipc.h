/* System V shared memory, message queues and semaphores. They outlive the processes that made them, and count as the
 * sandbox's memory, so headroom.c measures and removes them along with files. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

int64_t ipc_held_bytes(void);       /* An estimate, on the high side. */
bool ipc_remove_all(uid_t creator); /* Returns whether that user had made any. */
