/* The bounds of channels, which are numbered byte streams on the link between a worker and a guest. A sender starts
 * with a window of credit, spends it on data, and gets it back as the receiver passes those bytes on. So each end can
 * always read the link, and a channel that stalls holds up nothing else. */
#pragma once

#include <stddef.h>

#define CHANNELS_MAX 128                              /* That workers have opened in one sandbox. */
#define EGRESS_CHANNELS_MAX 64                        /* That its guest has opened, for connections to its proxy. */
#define EGRESS_REPORTED_MAX 100                       /* Hosts in each of a result's two lists. */
#define CHANNEL_DOWN_WINDOW_BYTES ((size_t)128 << 10) /* Towards the guest, which holds it in the sandbox's memory. */
#define CHANNEL_UP_WINDOW_BYTES ((size_t)256 << 10)
#define EGRESS_DOWN_WINDOW_BYTES ((size_t)384 << 10) /* For a channel that the guest has opened. */
