"""One module for each section, with a function run(bench)."""

NAMES = ["cell", "load", "pool", "sessionless", "memory", "languages", "gateway", "failover", "fleet", "blocked"]
NAMES += ["coding", "e2b", "ports", "egress", "scaling", "replay", "durable", "download", "backlog", "pods"]
NAMES += ["gvisor", "snapshots", "forks", "endurance", "embedded"]
NAMES += ["idle"]  # Last, because until a reboot it makes each new memory cgroup cost more.
