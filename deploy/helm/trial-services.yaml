# Kafka, Redis and an S3 store with which to try the chart. Each is one pod, which loses its data when it is deleted.
# Kafka and Redis take no login. The store's keys are those of the Secret `sandfleet`. See docs/operating/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: kafka}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {sandfleet.trial: kafka}
  template:
    metadata:
      labels: {sandfleet.trial: kafka}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # Kafka would take KAFKA_PORT for a setting.
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: kafka
          image: apache/kafka:4.1.0
          resources: {requests: {cpu: 200m, memory: 1Gi}}
          env:
            - {name: KAFKA_NODE_ID, value: "1"}
            - {name: KAFKA_PROCESS_ROLES, value: "broker,controller"}
            - {name: KAFKA_LISTENERS, value: "PLAINTEXT://:9092,CONTROLLER://localhost:9093"}
            - {name: KAFKA_ADVERTISED_LISTENERS, value: "PLAINTEXT://kafka:9092"}
            - {name: KAFKA_LISTENER_SECURITY_PROTOCOL_MAP, value: "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT"}
            - {name: KAFKA_CONTROLLER_LISTENER_NAMES, value: CONTROLLER}
            - {name: KAFKA_CONTROLLER_QUORUM_VOTERS, value: "1@localhost:9093"}
            - {name: KAFKA_LOG_DIRS, value: /var/lib/kafka/data}
            - {name: KAFKA_AUTO_CREATE_TOPICS_ENABLE, value: "false"}
            - {name: KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS, value: "0"}
            - {name: KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS, value: "4"}
            - {name: KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_TRANSACTION_STATE_LOG_MIN_ISR, value: "1"}
          volumeMounts: [{name: data, mountPath: /var/lib/kafka/data}]
          readinessProbe: {tcpSocket: {port: 9092}, periodSeconds: 2}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: redis}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {sandfleet.trial: redis}
  template:
    metadata:
      labels: {sandfleet.trial: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: redis
          image: redis:8
          resources: {requests: {cpu: 50m, memory: 64Mi}}
          args: [redis-server, --dir, /data, --appendonly, "yes", --maxmemory-policy, noeviction, --protected-mode, "no"]
          volumeMounts: [{name: data, mountPath: /data}]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: s3}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {sandfleet.trial: s3}
  template:
    metadata:
      labels: {sandfleet.trial: s3}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: s3
          image: chrislusf/seaweedfs:4.18
          resources: {requests: {cpu: 50m, memory: 128Mi}}
          # The master, the filer and the volumes ask for no signature, so they stay on loopback.
          command: [weed, server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3, -s3.ip.bind=0.0.0.0]
          args:
            - -s3.port.iceberg=0
            - -master.telemetry=false
            - -master.volumeSizeLimitMB=1024
            - -volume.max=0
            - -volume.preStopSeconds=0
          envFrom: [{secretRef: {name: sandfleet}}]
          volumeMounts: [{name: data, mountPath: /data}]
          startupProbe: # Also makes the bucket.
            exec:
              command:
                - sh
                - -c
                - >-
                  ask() { echo "$1" | timeout 20 weed shell -master=127.0.0.1:9333; };
                  ask s3.bucket.list | grep sandfleet || { ask 's3.bucket.create -name sandfleet'; false; }
            periodSeconds: 5
            timeoutSeconds: 45
            failureThreshold: 60
          readinessProbe: {tcpSocket: {port: 8333}, periodSeconds: 2}
---
apiVersion: v1
kind: Service
metadata: {name: kafka}
spec: {selector: {sandfleet.trial: kafka}, ports: [{port: 9092}], publishNotReadyAddresses: true}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec: {selector: {sandfleet.trial: redis}, ports: [{port: 6379}]}
---
apiVersion: v1
kind: Service
metadata: {name: s3}
spec: {selector: {sandfleet.trial: s3}, ports: [{port: 8333}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: trial-services}
spec:
  podSelector:
    matchExpressions: [{key: sandfleet.trial, operator: Exists}]
  ingress: [{from: [{podSelector: {}}]}]
