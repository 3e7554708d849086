/* `sandfleet doctor` checks a worker's set-up, and prints a finding for each check. doctor.c has the command, the
 * output and the store's check; Kafka, Redis and the backends have a file each. Each check runs the loop until it is
 * done. */
#pragma once

#include "worker/cli/command.h"
#include "worker/sandbox/findings.h"

struct doctor {
    const struct settings *settings;
    uv_loop_t *loop;
    bool json;
    size_t counts[VERDICT_FAIL + 1];
};

/* Prints it at once. remedy is NULL unless something is wrong. */
__attribute__((format(printf, 5, 6))) void doctor_report(struct doctor *doctor, const char *check, enum verdict verdict,
                                                         const char *remedy, const char *format, ...);

void doctor_check_kafka(struct doctor *doctor);
void doctor_check_redis(struct doctor *doctor);
void doctor_check_backend(struct doctor *doctor, const char *name);
