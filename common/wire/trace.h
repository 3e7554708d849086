/* Validates a W3C Trace Context `traceparent`. A job carries one as a Kafka header, and the gateway and the worker put
 * it in their logs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define TRACE_HEADER "traceparent"
#define TRACE_SIZE 56

/* Copies the four fields that every version has. If it is not valid, returns false and leaves `out` empty. */
bool trace_read(char out[TRACE_SIZE], const char *text, size_t len);
