/* The embedded stack is an in-process broker, a private Redis and one worker, for a command that has no brokers.
 * This module is the command's side, which starts and stops it; embedded/ holds the stack's own side.
 *
 * The stack runs in a child process with a session of its own, and cleans up when its socket to the command closes.
 * So it leaves nothing behind however the command ends, and a command that blocks on its output does not stall the
 * worker. */
#pragma once

#include "common/base/settings.h"

/* Does nothing if the settings have brokers. Otherwise forks, so call it before any thread starts; returns once jobs
 * are being read; and points the settings at the stack (brokers, redis, backend, embedded), ready for client_open().
 * Until the command handles them itself, SIGINT, SIGTERM and SIGHUP stop the stack first and then the command. */
int embedded_start(struct settings *settings, struct error *err);

/* For main(). */
void embedded_set_failure_status(int status); /* With which the command exits, saying why, if the stack dies. */
void embedded_stop(void);                     /* Returns once all is removed. Does nothing if none was started. */
void embedded_choose_backend(struct settings *settings); /* As embedded_start() would. */
