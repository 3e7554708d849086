/* An image's name, a line end and a config.json give a header that is safe to send, or none. */
#include <assert.h>
#include <stdint.h>
#include <string.h>

#include "common/base/text.h"
#include "worker/sandbox/docker/login.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_text char *image = memory_copy(data, size);
    char *config = strchr(image, '\n');
    if (!config)
        return 0;
    *config++ = '\0';
    struct error why = {0};
    scoped_text char *header =
        docker_login_header(config, size - (size_t)(config - image), image, "https://index.hub.test/v1/", &why);
    assert(!header || (!why.kind && !strpbrk(text_after(header, "X-Registry-Auth: "), " \r\n+/")));
    return 0;
}
