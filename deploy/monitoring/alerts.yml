# Prometheus rules for a fleet. docs/operating/operations.md says what to do about each.
groups:
  - name: sandfleet
    rules:
      - alert: SandfleetNoWorker
        expr: absent(sandfleet_ready == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready, so no job runs.

      - alert: SandfleetWorkerNotReady
        expr: sandfleet_ready == 0
        for: 15m # A first start may be pulling the image.
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes no jobs. Its /ready says why."

      - alert: SandfleetDependencyDown
        expr: max by (dependency) (sandfleet_dependency_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker gets an answer from {{ $labels.dependency }}.

      - alert: SandfleetDependencyErrors
        expr: sum by (dependency) (rate(sandfleet_dependency_errors_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.dependency }} keep failing.

      - alert: SandfleetJobsFailing
        expr: |
          sum by (tenant) (rate(sandfleet_jobs_total{status=~"unavailable|interrupted"}[5m]))
            / sum by (tenant) (rate(sandfleet_jobs_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the jobs of {{ $labels.tenant }} fail through the fleet's fault.

      - alert: SandfleetJobsWaiting
        expr: max by (tenant) (sandfleet_longest_wait_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Jobs of {{ $labels.tenant }} wait over a minute for a slot or a sandbox.

      # One long job holds its partition's offset, so lag alone is no fault.
      - alert: SandfleetStalled
        expr: |
          max by (tenant) (sandfleet_fleet_lag_records) > 0
            unless sum by (tenant) (sandfleet_running_jobs) > 0
            unless sum by (tenant) (rate(sandfleet_jobs_total[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.tenant }} has jobs in Kafka, and none runs or is answered."

      - alert: SandfleetSandboxesNearLimit
        expr: sum without (tenant) (sandfleet_sandboxes - sandfleet_pool_sandboxes) / sandfleet_sandboxes_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds over 90% of --max-sandboxes."

      - alert: SandfleetWorkersDying
        expr: sum by (tenant) (increase(sandfleet_dead_workers_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Three or more workers of {{ $labels.tenant }} lost their lease in half an hour.

      - alert: SandfleetCheckpointsFailing
        expr: sum by (tenant) (increase(sandfleet_failed_checkpoints_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Sessions of {{ $labels.tenant }} could not be saved.

      - alert: SandfleetDeadLetters
        expr: sum by (tenant) (increase(sandfleet_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has new dead letters. Run sandfleet status dead."
