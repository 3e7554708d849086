/* Parses the links on a package index's page for one project (PEP 503, with 592, 658 and 714). The catalog turns them
 * into wheels. No I/O. */
#pragma once

#include <stdbool.h>

/* All lent. */
struct page_link {
    const char *url;             /* As written, so maybe relative, but without its fragment. */
    const char *filename;        /* The last part of that, decoded. */
    const char *hash;            /* The fragment, such as sha256=HEX; or empty. */
    const char *requires_python; /* Or NULL. */
    const char *metadata_hash;   /* Not NULL if the wheel's metadata is at URL.metadata. May be just `true`. */
    const char *base;            /* The page's own <base>, or NULL. */
    bool yanked;
};

typedef void page_link_fn(void *arg, const struct page_link *link);
/* Reads up to the first NUL, and passes over whatever it does not understand. */
void page_read(const char *html, page_link_fn *each, void *arg);
