/* The port of the embedded stack's broker. A thread for each connection takes its requests in order. It answers those
 * that touch records itself (requests.h), and passes the others on to librdkafka's in-process broker, which keeps the
 * topics and the consumer groups. That broker could keep the records too, but it searches a partition's log from the
 * start for every fetch, and its 5 MB for each partition cannot be changed. */
#pragma once

#include "worker/cli/embedded/broker/logs.h"

/* Listens on a random port of 127.0.0.1 for as long as the process lives, and returns it, or -1. Once a process. */
int broker_server_start(struct logs *logs, int inner_port, struct error *err);
int broker_server_dial(int port); /* A blocking connection to that port of 127.0.0.1, or -1. */
