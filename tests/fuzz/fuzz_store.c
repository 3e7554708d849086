/* Any bytes, as an answer of S3 or of a source of credentials, a configuration file and a uri. */
#include <assert.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/memory.h"
#include "common/net/http/http.h"
#include "worker/offload/fetch.h"
#include "worker/offload/ini.h"
#include "worker/store/credential_source.h"
#include "worker/store/s3.h"
#include "worker/store/xml.h"

static void read_ini(const struct buffer *bytes) {
    scoped_fd int fd = memfd_create("ini", MFD_CLOEXEC);
    if (write(fd, bytes->data, bytes->len) != (ssize_t)bytes->len)
        abort();
    scoped_text char *path = text_format("/proc/self/fd/%d", fd), *value = ini_get(path, "global", "a-b");
    assert(!value || !strpbrk(value, "\r\n"));
}

static void read_uri(const char *text) {
    free(url_file_path(text));
    scoped_buffer struct buffer uri = {0};
    buffer_printf(&uri, "file:///");
    http_escape(&uri, text, "/");
    scoped_text char *path = url_file_path(uri.data);
    assert(path && strcmp(path + 1, text) == 0);
}

static void read_credentials(enum source_kind kind, const struct buffer *bytes) {
    scoped_credentials struct aws_credentials keys = {0};
    int64_t expires_ms;
    if (credential_answer_parse(kind, bytes, &keys, &expires_ms, &(struct error){0}) == 0)
        assert(keys.secret && !strpbrk(keys.key_id, " \r\n") && (!keys.token || !strpbrk(keys.token, " \r\n")));
    else
        assert(!keys.key_id && !keys.secret && !keys.token);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scoped_buffer struct buffer bytes = {0};
    buffer_reserve(&bytes, 0);
    buffer_append(&bytes, data, size);
    free(xml_error_code(&bytes));
    read_credentials(SOURCE_WEB_IDENTITY, &bytes);
    read_credentials(SOURCE_CONTAINER, &bytes);
    free(credential_container_url(NULL, bytes.data, &(struct error){0}));
    int64_t first, object_size;
    if (s3_parse_range(bytes.data, &first, &object_size))
        assert(first >= 0 && first < object_size);
    assert(!store_key_is_own(bytes.data) || size > 64);
    read_ini(&bytes);
    read_uri(bytes.data);
    return 0;
}
