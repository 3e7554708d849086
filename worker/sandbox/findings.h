/* How a backend tells `sandfleet doctor` what its checks have found. The checks live with the backend (`check` in
 * backend.h), and the doctor prints each finding. */
#pragma once

enum verdict { VERDICT_OK, VERDICT_SKIP, VERDICT_WARN, VERDICT_FAIL };

/* Where findings go. The texts are lent for the call. */
struct findings {
    void (*take)(void *arg, const char *check, enum verdict verdict, const char *remedy, const char *detail);
    void *arg;
};

/* `check` names the finding, as in "docker.engine". `remedy` is NULL unless something is wrong. */
__attribute__((format(printf, 5, 6))) void findings_add(const struct findings *findings, const char *check,
                                                        enum verdict verdict, const char *remedy, const char *format,
                                                        ...);
