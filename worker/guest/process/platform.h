/* Tells whether the sandbox's kernel is gVisor's, for the modules that must then do something in another way. */
#pragma once

#include <stdbool.h>

bool platform_is_gvisor(void); /* The first call must come before any code runs. */
