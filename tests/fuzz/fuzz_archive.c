/* Any bytes as a piece: nothing appears beside the root. */
#include <assert.h>
#include <fcntl.h>

#include "common/base/memory.h"
#include "worker/guest/checkpoint/archive.h"
#include "worker/guest/files/workspace.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char outer[] = "/tmp/fuzz-archive-XXXXXX";
    scoped_text char *root = text_format("%s/root", (char *)must(mkdtemp(outer)));
    const struct archive_root roots[] = {{"w", root, false}, {0}};
    struct unpacker *unpacker = unpacker_open(roots);
    unpacker_feed(unpacker, (const char *)data, size, &(struct error){0});
    unpacker_close(unpacker);
    tree_remove(AT_FDCWD, root);
    int removed = rmdir(outer);
    assert(removed == 0);
    return 0;
}
