/* The steps of the ops that start, restart, stop and list interpreters. docs/using/languages.md describes the ops. */
#pragma once

#include "worker/guest/job/job.h"

step_fn interpreter_ops_start, interpreter_ops_restart, interpreter_ops_stop, interpreter_ops_list;
