# A whole fleet on one machine. Sandboxes are containers of the same engine, outside this project and its network.
# docs/operating/deployment.md has the variables.
name: sandfleet

x-settings: &settings
  SANDFLEET_BROKERS: kafka:9092
  SANDFLEET_REDIS: redis://redis:6379
  SANDFLEET_STORE: s3://sandfleet/store
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: &s3-user sandfleet
  AWS_SECRET_ACCESS_KEY: &s3-secret ${S3_SECRET:?set it to a random string}

x-sandfleet: &sandfleet
  image: ${WORKER_IMAGE:-sandfleet}
  restart: unless-stopped
  stop_grace_period: 35s # Longer than --drain-timeout.
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  healthcheck:
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/8080 && printf 'GET /ready HTTP/1.0\r\n\r\n' >&3 && head -n 1 <&3 | grep ' 200 '
    <<: &often {interval: 5s, timeout: 10s, retries: 5, start_period: 3m}

services:
  worker:
    <<: *sandfleet
    build: {context: ../.., dockerfile: deploy/images/worker.Dockerfile}
    pull_policy: ${WORKER_PULL_POLICY:-never}
    environment:
      <<: *settings
      SANDFLEET_IMAGE: ${SANDBOX_IMAGE:-sandfleet-sandbox}
    group_add: ["${DOCKER_GID:?set it to the number of the group that owns the Docker socket}"]
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      - /var/cache/sandfleet
    depends_on:
      kafka: {condition: service_healthy}
      redis: {condition: service_healthy}
      s3: {condition: service_healthy}
      sandbox-image: {condition: service_completed_successfully}

  gateway:
    <<: *sandfleet
    pull_policy: ${WORKER_PULL_POLICY:-never}
    command: [serve]
    environment:
      <<: *settings
      SANDFLEET_API_KEYS: sandfleet:default:${API_KEY:?set it to a random string of 16 characters or more}
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8000}:8080"]
    depends_on:
      worker: {condition: service_started}

  # Runs nothing. It makes Compose build the image that the workers start.
  sandbox-image:
    image: ${SANDBOX_IMAGE:-sandfleet-sandbox}
    build: {context: ../images, dockerfile: sandbox.Dockerfile}
    pull_policy: ${SANDBOX_PULL_POLICY:-never}
    entrypoint: ["true"]
    network_mode: none

  kafka:
    image: ${KAFKA_IMAGE:-apache/kafka:4.1.0}
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 4
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *often
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9092"]

  redis:
    image: ${REDIS_IMAGE:-redis:8}
    restart: unless-stopped
    command: [redis-server, --dir, /data, --appendonly, "yes", --maxmemory-policy, noeviction, --protected-mode, "no"]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *often
      test: [CMD-SHELL, redis-cli ping | grep PONG]

  s3:
    image: ${S3_IMAGE:-chrislusf/seaweedfs:4.18}
    restart: unless-stopped
    # The master, the filer and the volumes ask for no signature, so they stay on loopback.
    entrypoint: [weed, server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0]
    command: [-master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=0, -volume.preStopSeconds=0]
    environment:
      AWS_ACCESS_KEY_ID: *s3-user
      AWS_SECRET_ACCESS_KEY: *s3-secret
    volumes: ["s3:/data"]
    healthcheck:
      <<: *often
      # Also makes the bucket, the first time.
      test:
        - CMD-SHELL
        - >-
          ask() { echo "$$1" | timeout 5 weed shell -master=127.0.0.1:9333; };
          ask s3.bucket.list | grep sandfleet || { ask 's3.bucket.create -name sandfleet'; false; }

volumes:
  kafka:
  redis:
  s3:
