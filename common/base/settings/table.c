/* The table of all settings, which drives the parser, --help and the manual. After changing a row, run
 * `build/tests/unit/test_configuration --write` to bring docs/operating/configuration.md up to date. */
#include <string.h>

#include "common/base/host.h"
#include "common/base/memory.h"
#include "common/base/settings.h"

#define AT(field) offsetof(struct settings, field)
#define ALL .commands = COMMANDS_ALL
#define WORKING .commands = COMMANDS_WORKING
#define GATEWAY .commands = COMMAND_SERVE | COMMAND_DEV

bool namespace_is_valid(const char *name) {
    size_t len = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-");
    return len >= 1 && len <= NAMESPACE_MAX_BYTES && !name[len];
}

static const char *check_namespace(const char *text) {
    return namespace_is_valid(text) ? NULL : "1 to 32 of a-z, 0-9 and -";
}

static const char *check_address(const char *text) {
    const char *colon = strrchr(text, ':');
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    bool valid = digits >= 1 && digits <= 5 && !colon[1 + digits] && strtol(colon + 1, NULL, 10) <= 65535;
    return valid ? NULL : "HOST:PORT";
}

static const char *check_host(const char *text) {
    return host_parse_pattern(&(struct host){0}, text, strlen(text)) ? NULL : HOST_PATTERN_FORMS;
}

static const char *check_store(const char *text) {
    bool valid = !strstr(text, "://") || (strncmp(text, "s3://", 5) == 0 && text[5] && text[5] != '/') ||
                 strncmp(text, "file:///", 8) == 0;
    return valid ? NULL : "a directory or s3://BUCKET[/PREFIX]";
}

static const char *check_pair(const char *text) {
    return *text != '=' && strchr(text, '=') ? NULL : "KEY=VALUE";
}

static const char *check_toleration(const char *text) {
    const char *effect = strchr(text, ':');
    bool known = !effect || strcmp(effect, ":NoSchedule") == 0 || strcmp(effect, ":PreferNoSchedule") == 0 ||
                 strcmp(effect, ":NoExecute") == 0;
    return known && strcspn(text, "=:") ? NULL : "KEY[=VALUE][:NoSchedule|:PreferNoSchedule|:NoExecute]";
}

const struct setting settings_table[] = {
    {"brokers", SETTING_TEXT, AT(brokers), NULL, "Kafka brokers. Without them, client commands use the embedded stack",
     ALL, .operand = "HOST:PORT,..."},
    {"namespace", SETTING_LIST, AT(namespaces), "sandfleet",
     "The tenant's name, which prefixes its topics, keys and paths. A worker may serve several", ALL, .operand = "NAME",
     .check = check_namespace},
    {"kafka-options", SETTING_PAIRS, AT(kafka_options), NULL, "A librdkafka property; may be repeated", ALL,
     .letter = 'X', .secret = true},
    {"kafka-options-file", SETTING_TEXT, AT(kafka_options_file), NULL,
     "A file of librdkafka properties, one name=value a line, for secrets", ALL, .operand = "FILE"},
    {"redis", SETTING_TEXT, AT(redis), NULL, "The Redis server that holds sessions and results", ALL, .operand = "URL",
     .secret = true},
    {"redis-min-replicas", SETTING_INTEGER, AT(redis_min_replicas), "0",
     "Redis replicas that must confirm a write before the worker acts on it. With 0, it waits up to 1 s for one",
     WORKING, .most = 32},
    {"store", SETTING_TEXT, AT(store), NULL,
     "Where artifacts and checkpoints go: a directory or s3://BUCKET/PREFIX. By default, under the user's cache", ALL,
     .operand = "PLACE", .secret = true, .check = check_store},
    {"listen", SETTING_TEXT, AT(listen), NULL, "Where to serve HTTP",
     .commands = COMMAND_WORKER | COMMAND_DEV | COMMAND_SERVE, .operand = "HOST:PORT", .check = check_address},
    {"advertise", SETTING_TEXT, AT(advertise), NULL,
     "Where gateways reach this worker's --listen, for forwarded ports. By default, taken from --listen",
     .commands = COMMAND_WORKER, .operand = "HOST:PORT", .check = check_address},
    {"log-level", SETTING_CHOICE, AT(log_level), "info", "The least severe level that is logged", ALL,
     .choices = "debug|info|warn|error|off"},
    {"partitions", SETTING_INTEGER, AT(partitions), "16", "Partitions of a jobs topic that the worker creates", WORKING,
     .least = 1, .most = 10000},
    {"replication", SETTING_INTEGER, AT(replication), "-1",
     "Replicas of a topic that the worker creates; -1 is the broker's default", WORKING, .least = -1, .most = 32},

    {"backend", SETTING_TEXT, AT(backend), "docker", "The kind of sandbox, unless a job picks another", WORKING,
     .choices = BACKEND_NAMES_WITH_BARS},
    {"image", SETTING_TEXT, AT(image), DEFAULT_IMAGE,
     "A container image, an E2B template, or for bwrap and gvisor the path of a root directory", WORKING,
     .operand = "IMAGE"},
    {"allowed-backends", SETTING_LIST, AT(allowed_backends), NULL, "Other backends that a job may pick", WORKING,
     .choices = BACKEND_NAMES_WITH_BARS},
    {"allowed-images", SETTING_LIST, AT(allowed_images), NULL,
     "Other images that a job may pick, by name or glob pattern", WORKING, .operand = "IMAGE,..."},
    {"max-pulls", SETTING_INTEGER, AT(max_pulls), "3", "Images that a worker pulls at once", WORKING, .least = 1},
    {"image-cache-mb", SETTING_INTEGER, AT(image_cache_mb), "51200",
     "Disk space for pulled images. Beyond it, the least recently used are removed; 0 keeps all", WORKING},
    {"run-dir", SETTING_TEXT, AT(run_dir), NULL,
     "The folder for the sockets of local sandboxes. By default, under the user's runtime directory", WORKING,
     .operand = "DIR"},
    {"docker-direct", SETTING_FLAG, AT(docker_direct), "true",
     "Whether a worker on its Docker engine's machine speeds up sandboxes with read-only mounts from --run-dir",
     WORKING},
    {"changes-dir", SETTING_TEXT, AT(changes_dir), "/var/tmp/sandfleet-changes",
     "A folder on disk for snapshots, and for the changes of writable bwrap and gvisor sandboxes", WORKING,
     .operand = "DIRECTORY"},
    {"docker-runtime", SETTING_TEXT, AT(docker_runtime), NULL,
     "The engine's runtime for sandboxes, such as runsc (gVisor) or kata. By default, the engine's own choice", WORKING,
     .operand = "NAME"},
    {"docker-network", SETTING_TEXT, AT(docker_network), "bridge",
     "The Docker network that a sandbox with network access joins", WORKING, .operand = "NAME"},
    {"nested-bwrap", SETTING_FLAG, AT(nested_bwrap), "false",
     "Runs code inside Bubblewrap inside each Docker container. The image must have bwrap", WORKING},
    {"kubeconfig", SETTING_TEXT, AT(kubernetes.kubeconfig), NULL,
     "How to reach the cluster. By default $KUBECONFIG, the pod's service account, or ~/.kube/config", WORKING,
     .operand = "FILE"},
    {"kubernetes-namespace", SETTING_TEXT, AT(kubernetes.namespace), NULL,
     "Where sandboxes' pods go. By default, the namespace of the kubeconfig or the service account", WORKING,
     .operand = "NAME"},
    {"kubernetes-guest-image", SETTING_TEXT, AT(kubernetes.guest_image), NULL,
     "The worker's own image, from which pods copy the program that runs jobs", WORKING, .operand = "IMAGE"},
    {"kubernetes-runtime-class", SETTING_TEXT, AT(kubernetes.runtime_class), NULL,
     "The RuntimeClass of sandboxes' pods, such as one for gVisor or Kata", WORKING, .operand = "NAME"},
    {"kubernetes-node-selector", SETTING_LIST, AT(kubernetes.node_selector), NULL,
     "Labels that a sandbox's node must have", WORKING, .operand = "KEY=VALUE,...", .check = check_pair},
    {"kubernetes-tolerations", SETTING_LIST, AT(kubernetes.tolerations), NULL, "Taints that sandboxes' pods tolerate",
     WORKING, .operand = "KEY[=VALUE][:EFFECT],...", .check = check_toleration},
    {"kubernetes-pull-secrets", SETTING_LIST, AT(kubernetes.pull_secrets), NULL,
     "Secrets of the sandboxes' namespace with which nodes pull images", WORKING, .operand = "NAME,..."},
    {"kubernetes-annotations", SETTING_LIST, AT(kubernetes.annotations), NULL, "Annotations for sandboxes' pods",
     WORKING, .operand = "KEY=VALUE,...", .check = check_pair},
    {"kubernetes-cpu-request-percent", SETTING_INTEGER, AT(kubernetes.cpu_request_percent), "10",
     "The share of a sandbox's cpus that its pod requests", WORKING, .least = 1, .most = 100},
    {"kubernetes-memory-request-percent", SETTING_INTEGER, AT(kubernetes.memory_request_percent), "25",
     "The share of a sandbox's memory_mb that its pod requests", WORKING, .least = 1, .most = 100},
    {"kubernetes-check-port", SETTING_INTEGER, AT(kubernetes.check_port), "0",
     "The port on which the worker checks that a pod's network is closed; 0 is any free one", WORKING, .most = 65535},
    {"kubernetes-allow-open-network", SETTING_FLAG, AT(kubernetes.allow_open_network), "false",
     "Runs code in pods without checking that a NetworkPolicy closes their network", WORKING},
    {"kubernetes-schedule-timeout", SETTING_DURATION, AT(kubernetes.schedule_timeout_ms), "120s",
     "How long a pod may wait for a node", WORKING, .least = 1},
    {"kubernetes-start-timeout", SETTING_DURATION, AT(kubernetes.start_timeout_ms), "600s",
     "How long a pod that has a node may take to pull its images and start", WORKING, .least = 1},
    {"kubernetes-eviction-grace", SETTING_DURATION, AT(kubernetes.eviction_grace_ms), "120s",
     "How long an evicted pod has to finish its job and have its session saved", WORKING, .least = 5000},

    {"timeout", SETTING_DURATION, AT(defaults.timeout_ms), "60s", "A job's default limit on running time", WORKING,
     .alias = "SANDBOX_TIMEOUT_SECONDS", .least = 1},
    {"memory-mb", SETTING_INTEGER, AT(defaults.memory_mb), "1024", "A sandbox's default memory", WORKING,
     .alias = "SANDBOX_MEMORY_LIMIT", .alias_in_kb = true, .least = SANDBOX_MIN_MEMORY_MB},
    {"cpus", SETTING_REAL, AT(defaults.cpus), "1", "A sandbox's default share of CPU, in cores", WORKING,
     .alias = "SANDBOX_CPU_QUOTA", .least = SANDBOX_MIN_CPUS},
    {"disk-mb", SETTING_INTEGER, AT(defaults.disk_mb), "512", "A sandbox's default disk", WORKING, .least = 1},
    {"max-processes", SETTING_INTEGER, AT(defaults.max_processes), "256",
     "A sandbox's default limit on processes and threads", WORKING, .least = 1},
    {"idle-timeout", SETTING_DURATION, AT(defaults.idle_timeout_ms), "900s",
     "The default idle time after which a session's sandbox is destroyed", WORKING, .least = 1},
    {"network", SETTING_FLAG, AT(defaults.network), "false", "Whether sandboxes have a network by default", WORKING,
     .alias = "SANDBOX_ALLOW_NETWORK"},
    {"hosts", SETTING_LIST, AT(hosts), NULL,
     "The hosts that sandboxes may reach by default, through the worker's proxy", WORKING, .operand = "HOST,...",
     .check = check_host},
    {"writable", SETTING_FLAG, AT(defaults.writable), "false",
     "Whether sandboxes are writable by default, with the image's own user", WORKING},
    {"subprocesses", SETTING_FLAG, AT(defaults.subprocesses), "true", "Whether code may start processes by default",
     WORKING},

    {"timeout-cap", SETTING_DURATION, AT(caps.timeout_ms), "1h", "The largest timeout_s that a job may state", WORKING,
     .least = 1},
    {"memory-mb-cap", SETTING_INTEGER, AT(caps.memory_mb), "16384", "The largest memory_mb that a job may state",
     WORKING, .least = SANDBOX_MIN_MEMORY_MB},
    {"cpus-cap", SETTING_REAL, AT(caps.cpus), "16", "The largest cpus that a job may state", WORKING,
     .least = SANDBOX_MIN_CPUS},
    {"disk-mb-cap", SETTING_INTEGER, AT(caps.disk_mb), "16384", "The largest disk_mb that a job may state", WORKING,
     .least = 1},
    {"max-processes-cap", SETTING_INTEGER, AT(caps.max_processes), "4096",
     "The largest max_processes that a job may state", WORKING, .least = 1},
    {"idle-timeout-cap", SETTING_DURATION, AT(caps.idle_timeout_ms), "1d",
     "The largest idle_timeout_s that a job may state", WORKING, .least = 1},
    {"allow-network", SETTING_FLAG, AT(caps.network), "false", "Whether a job may ask for a network", WORKING},
    {"allowed-hosts", SETTING_LIST, AT(allowed_hosts), NULL,
     "The hosts that a job may ask for: NAME, *.SUFFIX, * or an address, with an optional :PORT. By default, --hosts",
     WORKING, .operand = "HOST,...", .check = check_host},
    {"allow-writable", SETTING_FLAG, AT(caps.writable), "false",
     "Whether a job may ask for a writable sandbox. The embedded stack allows it", WORKING},
    {"allow-subprocesses", SETTING_FLAG, AT(caps.subprocesses), "true", "Whether a job may ask to start processes",
     WORKING},

    {"concurrency", SETTING_INTEGER, AT(concurrency), "32", "Jobs that a worker runs at once", WORKING, .least = 1,
     .most = 100000},
    {"max-sandboxes", SETTING_INTEGER, AT(max_sandboxes), "256", "Sandboxes that a worker holds, busy or idle", WORKING,
     .least = 1, .most = 100000},
    {"memory-headroom-mb", SETTING_INTEGER, AT(memory_headroom_mb), "256",
     "Memory to keep free on the sandboxes' machine. With less, the worker creates no more sandboxes", WORKING,
     .most = 1e9},
    {"total-memory-mb", SETTING_INTEGER, AT(total_memory_mb), "0",
     "The most that the memory limits of a worker's sandboxes may add up to; 0 is no limit", WORKING, .most = 1e9},
    {"user-concurrency", SETTING_INTEGER, AT(user_concurrency), "0",
     "Jobs that one user of a namespace may run at once, in the whole fleet; 0 is no limit", WORKING, .most = 100000},
    {"user-sandboxes", SETTING_INTEGER, AT(user_sandboxes), "0",
     "Sandboxes that one user of a namespace may hold, in the whole fleet; 0 is no limit", WORKING, .most = 100000},
    {"pool-size", SETTING_INTEGER, AT(pool_size), "0", "Unused sandboxes kept ready", WORKING,
     .alias = "SANDBOX_POOL_SIZE", .most = 100000},
    {"pool-growth", SETTING_INTEGER, AT(pool_growth), "4",
     "The multiple of --pool-size to which the pool may grow while jobs find it empty", WORKING, .least = 1,
     .most = 1000},
    {"preload", SETTING_LIST, AT(preload), NULL, "Python modules to import in advance, in the pool and in templates",
     WORKING, .operand = "MODULE,..."},
    {"templates", SETTING_FLAG, AT(templates), "true",
     "Whether bwrap and gvisor sandboxes are copies of a preloaded interpreter", WORKING},
    {"backlog-mb", SETTING_INTEGER, AT(backlog_mb), "32",
     "Memory for waiting jobs. Those that do not fit are fetched from Kafka again later", WORKING, .least = 1,
     .most = 65536},
    {"drain-timeout", SETTING_DURATION, AT(drain_timeout_ms), "25s",
     "How long a stopping worker has to finish its jobs and save its sessions", WORKING},
    {"result-ttl", SETTING_DURATION, AT(result_ttl_ms), "1h", "How long an id and its result are remembered", WORKING,
     .least = 1},
    {"lease", SETTING_DURATION, AT(lease_ms), "5s",
     "How long a worker may go without a heartbeat before it counts as dead", WORKING, .least = 500},
    {"slot-timeout", SETTING_DURATION, AT(slot_timeout_ms), "30s",
     "How long a job waits for a new sandbox when no worker has room", WORKING},
    {"unreachable-timeout", SETTING_DURATION, AT(unreachable_timeout_ms), "30s",
     "How long a job waits for a sandbox that does not answer", WORKING},
    {"guest-grace", SETTING_DURATION, AT(guest_grace_ms), "60s",
     "How long past its idle timeout a sandbox waits for a worker before it ends itself", WORKING},
    {"sweep-interval", SETTING_DURATION, AT(sweep_interval_ms), "60s",
     "Time between searches for sandboxes that have no owner", WORKING, .least = 100},
    {"artifact-ttl", SETTING_DURATION, AT(artifact_ttl_ms), "7d", "How long artifacts are kept; at least --result-ttl",
     WORKING, .least = 1},
    {"checkpoint-ttl", SETTING_DURATION, AT(checkpoint_ttl_ms), "30d",
     "How long after its last job a durable session can be restored", WORKING, .least = 1},
    {"store-public-endpoint", SETTING_TEXT, AT(store_public_endpoint), NULL,
     "The S3 endpoint in signed URLs, if callers reach it by another address than workers do", ALL, .operand = "URL"},

    {"upstreams-file", SETTING_TEXT, AT(egress.upstreams_file), NULL,
     "A JSON file of servers that code reaches at http://NAME.internal/, and the secret headers to add", WORKING,
     .operand = "FILE"},
    {"egress-proxy", SETTING_TEXT, AT(egress.proxy), NULL,
     "The proxy through which the worker reaches sandboxes' hosts, or none. By default, that of https_proxy", WORKING,
     .operand = "URL", .secret = true},
    {"egress-proxy-resolves", SETTING_FLAG, AT(egress.proxy_resolves), "false",
     "Lets --egress-proxy resolve host names. It must then refuse private addresses itself", WORKING},
    {"egress-mb", SETTING_INTEGER, AT(egress.mb), "16384",
     "The total traffic that a sandbox may exchange with its hosts; 0 is no limit", WORKING, .most = 1e9},

    {"allowed-packages", SETTING_LIST, AT(allowed_packages), "pandas,numpy,matplotlib,seaborn,scikit-learn,scipy",
     "Python packages that a job may install, each with an optional version limit; * is any", WORKING,
     .operand = "NAME,..."},
    {"package-index", SETTING_LIST, AT(package_indexes), NULL,
     "A Python package index. Without this and --wheelhouse, what pip would use", WORKING, .operand = "URL,...",
     .secret = true},
    {"wheelhouse", SETTING_LIST, AT(wheelhouses), NULL, "A directory of wheels to install from", WORKING,
     .operand = "DIR,..."},
    {"package-cache", SETTING_TEXT, AT(package_cache), NULL,
     "Where downloaded wheels are kept. By default, under the user's cache directory", WORKING, .operand = "DIR"},
    {"package-cache-mb", SETTING_INTEGER, AT(package_cache_mb), "4096", "The size to which --package-cache is trimmed",
     WORKING, .least = 1, .most = 1e9},

    {"api-keys", SETTING_LIST, AT(api_keys), NULL, "The gateway's API keys. Without any, it listens only on loopback",
     GATEWAY, .operand = "NAMESPACE:USER:KEY,...", .secret = true},
    {"api-keys-file", SETTING_TEXT, AT(api_keys_file), NULL, "A file of API keys, one a line", GATEWAY,
     .operand = "FILE"},
    {"link-secret", SETTING_TEXT, AT(link_secret), NULL,
     "Signs the gateway's artifact uris and links to ports. By default it is derived from the API keys", GATEWAY,
     .secret = true},
    {"ports-origin", SETTING_TEXT, AT(ports_origin), NULL,
     "The wildcard origin at which browsers reach forwarded ports. On loopback, by default *.localhost", GATEWAY,
     .operand = "https://*.DOMAIN"},
    {"e2b-templates", SETTING_LIST, AT(e2b_templates), NULL,
     "Images for the template names that E2B's SDKs send. base and code-interpreter-v1 default to --image", GATEWAY,
     .operand = "NAME=IMAGE,...", .check = check_pair},
    {"tls-cert", SETTING_TEXT, AT(tls_cert), NULL, "A PEM certificate chain, with which the gateway speaks only TLS",
     GATEWAY, .operand = "FILE"},
    {"tls-key", SETTING_TEXT, AT(tls_key), NULL, "The private key of --tls-cert", GATEWAY, .operand = "FILE"},
    {"max-requests", SETTING_INTEGER, AT(max_requests), "2048", "Jobs that a gateway waits for at once",
     GATEWAY | COMMAND_MCP, .least = 1, .most = 100000},
    {"max-upload-mb", SETTING_INTEGER, AT(max_upload_mb), "512", "The largest file that the gateway takes", GATEWAY,
     .least = 1, .most = 1e6},
    {"request-timeout", SETTING_DURATION, AT(request_timeout_ms), "10s",
     "How long a request may take to arrive. Each 16 KiB of its body adds a second", GATEWAY, .least = 100},
};

const size_t settings_count = COUNT_OF(settings_table);
