image:
  repository: sandfleet
  tag: "" # By default, the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Kafka, Redis and the store are yours to run.
brokers: "" # HOST:PORT,...
store: "" # s3://BUCKET/PREFIX
namespaces: [sandfleet] # Tenants, not Kubernetes namespaces.

# A Secret whose keys become variables of the workers and the gateway: SANDFLEET_REDIS, and as needed
# SANDFLEET_KAFKA_OPTIONS, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and E2B_API_KEY.
secret: sandfleet
# A Secret whose keys become files in /etc/sandfleet, such as the authority that signed Redis or Kafka.
filesSecret: ""
# Variables that are not secret, such as AWS_REGION.
env: {}

# kubernetes is recommended: each sandbox is a pod, and no pod is privileged. See `sandboxes`.
# docker puts them in privileged engines. See `engine`. e2b needs neither.
backend: docker
sandboxImage: "" # An image that the nodes or engines can pull, or an E2B template. By default, the program's own default.
sandboxPullSecret: "" # A kubernetes.io/dockerconfigjson Secret for that image.

drainSeconds: 25 # How long a stopping pod lets jobs finish. Its grace period follows.

worker:
  replicas: 2 # Unless autoscaling is on.
  settings: {} # Flags of `sandfleet worker`, such as {pool-size: 4, idle-timeout: 5m}.
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}
  cacheSize: 6Gi # Holds --package-cache-mb of wheels.
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

sandboxes: # With backend: kubernetes. Their namespace needs its own sandboxPullSecret and imagePullSecrets.
  namespace: "" # Of this release's sandboxes and nothing else. By default NAMESPACE-RELEASE-sandboxes.
  createNamespace: true
  # The Pod Security Standard of that namespace. By default restricted, or baseline if worker.settings allows writable.
  podSecurity: ""
  quota: {} # The hard limits of a ResourceQuota, such as {pods: 500, requests.memory: 200Gi}.
  allowOpenNetwork: false # Run code even though the cluster does not enforce NetworkPolicies.
  runtimeClassName: "" # Such as gvisor or kata.
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

engine: # With backend: docker.
  image: docker:29-dind
  replicas: 1
  waitSeconds: 60 # How long a starting worker waits for the engine that it drew, before it draws another.
  # Secrets with ca.crt, tls.crt and tls.key, as ../engine-certificates or cert-manager makes them.
  serverSecret: sandfleet-engine-server
  clientSecret: sandfleet-engine-client
  # Of dockerd, after the --mtu and --cgroup-parent that the pod works out.
  flags: [--icc=false] # This one keeps sandboxes with a network apart, and needs br_netfilter on the node.
  storage: 30Gi # For images.
  storageClass: ""
  resources: # The sandboxes count against these.
    requests: {cpu: "2", memory: 4Gi}
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

gateway:
  enabled: true
  replicas: 2
  secret: sandfleet-gateway # Holds SANDFLEET_API_KEYS, and perhaps SANDFLEET_LINK_SECRET.
  settings: {} # Flags of `sandfleet serve`, such as {ports-origin: "https://*.ports.example.net"}.
  serviceType: ClusterIP
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may reach the gateway, and who may scrape it and the workers. An empty list is nobody.
  # The gateway may always reach the workers, for forwarded ports.
  gatewayFrom:
    - podSelector: {}
  metricsFrom:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  # Engines, and sandboxes with a network, reach DNS and IPv4 addresses outside these ranges.
  privateRanges: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
  engineEgress: [] # More rules, say for a private registry.
  sandboxEgress: [] # More rules for the pods of sandboxes with a network.

autoscaling: # Needs KEDA 2.17 or later.
  enabled: false
  minReplicas: 2
  maxReplicas: 16
  targetDemand: 0.8 # The share of the fleet's slots or sandboxes to keep in use.
  keepBusyWorkers: true # Never scale to fewer workers than are running jobs.
  scaleDownSeconds: 300
  kedaNamespace: keda # The NetworkPolicy lets its pods read the workers' metrics.
  # Also keep a worker for each so many unanswered jobs, running ones included. KEDA asks Kafka, unless this is null.
  lagThreshold: 24
  triggerAuthentication: "" # The name of a TriggerAuthentication for that, for TLS or SASL.

serviceMonitor: # Needs the Prometheus operator.
  enabled: false
  interval: 15s
  labels: {}

# An existing account for the workers and the gateway. By default the chart makes one if it needs one. With backend:
# kubernetes it may make pods in the sandboxes' namespace, and only the workers get its token.
serviceAccountName: ""
serviceAccountAnnotations: {} # For the chart's own, such as eks.amazonaws.com/role-arn.
