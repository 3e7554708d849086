/* No checkpoint of a default sandbox holds the files in its image's volumes. So a save notes which volumes had any,
 * and a restore names those in `lost`. */
#pragma once

#include <jansson.h>

/* `volumes` is the text of --volumes, or NULL. Writes the note only if a volume has files. Fails with errno. */
int volumes_write_note(const char *volumes, const char *note_path);
void volumes_read_note(const char *note_path, json_t *lost);
