#include "worker/store/aws.h"

#include <string.h>

#include "common/base/environment.h"
#include "common/base/memory.h"
#include "worker/offload/fetch.h"
#include "worker/offload/ini.h"

#define REGION_MAX_BYTES 64

static char *from_file(const char *variable, const char *name, const char *section, const char *key) {
    if (env_get(variable))
        return ini_get(env_get(variable), section, key);
    scoped_text char *path = env_get("HOME") ? text_format("%s/.aws/%s", env_get("HOME"), name) : NULL;
    return path ? ini_get(path, section, key) : NULL;
}

char *aws_profile_get(const char *key) {
    const char *profile = env_get("AWS_PROFILE") ? env_get("AWS_PROFILE") : "default";
    scoped_text char *section = text_format("%s%s", strcmp(profile, "default") == 0 ? "" : "profile ", profile);
    char *value = from_file("AWS_SHARED_CREDENTIALS_FILE", "credentials", profile, key);
    value = value ? value : from_file("AWS_CONFIG_FILE", "config", section, key);
    if (value && *value)
        return value;
    free(value);
    return NULL;
}

char *aws_setting(const char *variable, const char *second, const char *key) {
    const char *value = env_get(env_get(variable) || !second ? variable : second);
    return value ? text_copy(value) : aws_profile_get(key);
}

int aws_config_read(struct aws_config *config, struct error *err) {
    *config = (struct aws_config){.region = aws_setting("AWS_REGION", "AWS_DEFAULT_REGION", "region"),
                                  .endpoint = aws_setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "endpoint_url"),
                                  .ca_file = aws_setting("AWS_CA_BUNDLE", NULL, "ca_bundle")};
    if (!config->region)
        config->region = text_copy("us-east-1");
    size_t len = strspn(config->region, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_");
    if (config->region[len] || len > REGION_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "AWS_REGION must be a name such as eu-west-1");
    return 0;
}

void aws_config_clear(struct aws_config *config) {
    free(config->region);
    free(config->endpoint);
    free(config->ca_file);
}

int aws_address_of(struct aws_address *address, const char *endpoint, const char *region, const char *bucket,
                   struct error *err) {
    *address = (struct aws_address){0};
    if (!endpoint) {
        /* AWS's certificates cover one label before the service's name, so any other bucket goes in the path. */
        bool in_host = !bucket[strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-")];
        address->origin = text_format("https://%s%ss3.%s.amazonaws.com%s", in_host ? bucket : "", in_host ? "." : "",
                                      region, strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
        address->path = in_host ? text_copy("/") : text_format("/%s/", bucket);
        return 0;
    }
    if (!(address->origin = url_origin(endpoint)) || strpbrk(endpoint, "@?#"))
        return error_set(err, ERROR_INVALID, "it must be http[s]://HOST[:PORT][/PATH]");
    const char *base = strchrnul(strstr(endpoint, "://") + 3, '/');
    size_t len = strlen(base);
    while (len && base[len - 1] == '/')
        len--;
    address->path = text_format("%.*s/%s/", (int)len, base, bucket);
    return 0;
}

void aws_address_clear(struct aws_address *address) {
    free(address->origin);
    free(address->path);
}
