/* Reads INI files as pip and the AWS tools write them, so that a worker finds the machine's package index and S3
 * credentials. */
#pragma once

/* The last value of that key, or NULL, also if the file cannot be read. In a key, case does not count and _ is -. The
 * lines of a value that goes on over indented lines are joined with spaces. */
char *ini_get(const char *path, const char *section, const char *key);
