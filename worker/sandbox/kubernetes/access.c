#include "worker/sandbox/kubernetes/access.h"

#include <ctype.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/environment.h"
#include "common/base/memory.h"
#include "worker/offload/files.h"

#define ACCOUNT_FOLDER "/var/run/secrets/kubernetes.io/serviceaccount"
#define FILE_MAX_BYTES MIB

static int read_file(const char *path, struct buffer *text, struct error *err) {
    scoped_fd int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "open %s", path);
    if (files_read(fd, 0, FILE_MAX_BYTES + 1, text, err) < 0)
        return error_wrap(err, "%s", path);
    buffer_append(text, "", 0);
    return text->len > FILE_MAX_BYTES ? error_set(err, ERROR_INVALID, "%s is over 1 MiB", path) : 0;
}

/* Replaces *kept with what the file holds, without white space at its end. */
static int read_word(const char *path, char **kept, struct error *err) {
    scoped_buffer struct buffer text = {0};
    if (read_file(path, &text, err) < 0)
        return -1;
    while (text.len && isspace((unsigned char)text.data[text.len - 1]))
        text.data[--text.len] = '\0';
    if (!text.len)
        return error_set(err, ERROR_INVALID, "%s is empty", path);
    text_replace(kept, text.data);
    return 0;
}

static int read_kubeconfig(struct kube_access *access, const char *path, struct error *err) {
    access->source = text_format("the kubeconfig %s", path);
    scoped_buffer struct buffer text = {0};
    if (read_file(path, &text, err) < 0)
        return error_wrap(err, "find the cluster");
    scoped_text char *folder = strchr(path, '/') ? memory_copy(path, (size_t)(strrchr(path, '/') - path)) : NULL;
    if (kubeconfig_parse(&access->config, text.data, text.len, folder ? folder : ".", err) < 0)
        return error_wrap(err, "%s", access->source);
    return 0;
}

static int read_service_account(struct kube_access *access, const char *host, struct error *err) {
    const char *port = env_get("KUBERNETES_SERVICE_PORT");
    bool is_v6 = strchr(host, ':');
    access->source = text_copy("the pod's service account");
    access->route.no_proxy = true;
    access->config = (struct kubeconfig){
        .server = text_format("https://%s%s%s:%s", is_v6 ? "[" : "", host, is_v6 ? "]" : "", port ? port : "443"),
        .token_file = text_copy(ACCOUNT_FOLDER "/token"),
        .authority.path = text_copy(ACCOUNT_FOLDER "/ca.crt")};
    if (read_word(ACCOUNT_FOLDER "/namespace", &access->config.namespace, err) < 0)
        return error_wrap(err, "the worker's pod needs automountServiceAccountToken, or --kubeconfig");
    return 0;
}

static int find_config(struct kube_access *access, const char *named, struct error *err) {
    const char *listed = env_get("KUBECONFIG"), *host = env_get("KUBERNETES_SERVICE_HOST"), *home = env_get("HOME");
    if (!named && listed && strchr(listed, ':'))
        return error_set(err, ERROR_INVALID, "KUBECONFIG lists several files; name one with --kubeconfig");
    if (named || listed)
        return read_kubeconfig(access, named ? named : listed, err);
    if (host)
        return read_service_account(access, host, err);
    scoped_text char *usual = text_format("%s/.kube/config", home ? home : "");
    return read_kubeconfig(access, usual, err);
}

static int give_path(struct kube_access *access, struct kubeconfig_pem *pem, struct error *err) {
    if (!pem->data.len)
        return 0;
    scoped_fd int fd = memfd_create("kubeconfig", MFD_CLOEXEC);
    if (fd < 0 || write(fd, pem->data.data, pem->data.len) != (ssize_t)pem->data.len)
        return error_errno(err, "keep a certificate in memory");
    pem->path = text_format("/proc/self/fd/%d", fd);
    access->memory_files[access->memory_file_count++] = take_fd(&fd);
    return 0;
}

static int open_access(struct kube_access *access, const struct kubernetes_settings *settings, struct error *err) {
    struct kubeconfig *config = &access->config;
    if (find_config(access, settings->kubeconfig, err) < 0 || give_path(access, &config->authority, err) < 0 ||
        give_path(access, &config->certificate, err) < 0 || give_path(access, &config->key, err) < 0 ||
        (config->token_file && read_word(config->token_file, &config->token, err) < 0))
        return -1;
    access->route.ca_file = config->authority.path;
    access->route.cert_file = config->certificate.path;
    access->route.key_file = config->key.path;
    if (settings->namespace || !config->namespace)
        text_replace(&config->namespace, settings->namespace ? settings->namespace : "default");
    size_t len = strspn(config->namespace, "abcdefghijklmnopqrstuvwxyz0123456789-");
    if (!len || len > 63 || config->namespace[len])
        return error_set(err, ERROR_INVALID, "\"%.100s\" cannot be a namespace of Kubernetes", config->namespace);
    return 0;
}

int kube_access_open(struct kube_access *access, const struct kubernetes_settings *settings, struct error *err) {
    *access = (struct kube_access){0};
    if (open_access(access, settings, err) == 0)
        return 0;
    err->kind = ERROR_INVALID;
    return -1;
}

char *kube_access_header(struct kube_access *access) {
    if (access->config.token_file)
        read_word(access->config.token_file, &access->config.token, &(struct error){0});
    return access->config.token ? text_format("Authorization: Bearer %s", access->config.token) : NULL;
}

void kube_access_close(struct kube_access *access) {
    while (access->memory_file_count)
        close(access->memory_files[--access->memory_file_count]);
    kubeconfig_free(&access->config);
    free(access->source);
}
