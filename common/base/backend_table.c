#include "common/base/backend_table.h"

#include <assert.h>
#include <string.h>

#include "common/base/memory.h"

#define AS_ROW(id, ...) {.name = #id, __VA_ARGS__},

static const struct backend_row rows[] = {BACKEND_TABLE(AS_ROW)};

static const struct backend_row *find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        if (strcmp(rows[i].name, name) == 0)
            return &rows[i];
    return NULL;
}

const struct backend_row *backend_table_row(const char *name) {
    const struct backend_row *row = find(name);
    assert(row);
    return row;
}

bool backend_table_always_proves(const char *name) {
    return find(name) && find(name)->always_proof;
}

bool backend_table_has_snapshots(const char *name) {
    return find(name) && find(name)->snapshots;
}
