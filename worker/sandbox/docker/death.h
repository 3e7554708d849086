/* Works out from the engine's recent events whether a container died at its memory limit. A container removes itself
 * when it exits, so its state cannot be asked for, and `OOMKilled` there also stays set after a kill that the guest
 * survived. It does no I/O. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The path that asks for the events of that container up to now, to be freed. */
char *docker_death_path(const char *id);
/* `events` is the answer, one JSON map a line. A kill for memory counts if it is within window_ms of the death. */
bool docker_died_of_memory(const char *events, int64_t window_ms);
