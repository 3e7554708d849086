/* The extended attributes of a file that jobs can set and see, and that checkpoints keep. */
#pragma once

#define ATTRIBUTE_PREFIX "user."
#define ATTRIBUTES_MAX_COUNT 64
#define ATTRIBUTES_MAX_BYTES 4096 /* Of one file's names and values. */
