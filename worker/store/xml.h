/* Reads the text of elements from S3's XML responses, which is all that s3.c needs of errors and listings. */
#pragma once

#include "common/base/buffer.h"

/* Runs at each element's end, with its own text if it has no children. Both are lent. */
typedef void element_fn(void *arg, const char *name, const char *text);
int xml_read(const struct buffer *xml, element_fn *each, void *arg, struct error *err);
/* The text of the first such element, or NULL. */
char *xml_find(const struct buffer *xml, const char *name);
