# Alerts for shf. Every replica reports the same broker statistics, so those use max(), not sum().
# Test a change with: promtool test rules alerts_test.yaml
groups:
  - name: shf
    rules:
      - alert: ShfDown
        expr: up{job="shf"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "shf at {{ $labels.instance }} does not respond"
          runbook: docs/runbook.md#no-daemon-responds

      - alert: ShfDetached
        expr: min by (job, subscription) (shf_broker_attached) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.subscription }} is not connected to its broker"
          runbook: docs/runbook.md#broker-unreachable

      - alert: ShfEndpointDown
        expr: min by (job, subscription) (shf_endpoint_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The endpoint of {{ $labels.subscription }} is down"
          runbook: docs/runbook.md#endpoint-down

      # The three states below can flap between scrapes, which would reset `for` on the bare series.
      - alert: ShfFailing
        expr: max by (job, subscription) (max_over_time(shf_subscription_state{state="failing"}[2m])) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Most requests of {{ $labels.subscription }} fail"
          runbook: docs/runbook.md#failing

      - alert: ShfWorkerCrashing
        expr: max by (job, subscription) (max_over_time(shf_subscription_state{state="crashed"}[2m])) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The worker of {{ $labels.subscription }} keeps crashing"
          runbook: docs/runbook.md#crashed

      - alert: ShfNoFileDescriptor
        expr: max by (job, instance) (max_over_time(shf_subscription_state{state="no file descriptor"}[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "shf at {{ $labels.instance }} runs out of file descriptors"
          runbook: docs/runbook.md#no-file-descriptor

      - alert: ShfDeadLetterStoreRefusing
        expr: max by (job, subscription) (shf_subscription_state{state="dead-letter store refusing"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} cannot store its dead letters"
          runbook: docs/runbook.md#dead-letter-store-refusing

      - alert: ShfMessagesOld
        expr: max by (job, subscription) (shf_oldest_message_age_seconds) > 15 * 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} has a message that is over 15 minutes old"
          runbook: docs/runbook.md#the-backlog-grows

      # Needs no timestamps, which RabbitMQ's messages may lack.
      - alert: ShfStalled
        expr: >
          max by (job, subscription) (shf_backlog_messages) > 0
          and sum by (job, subscription) (increase(shf_deliveries_total{outcome="delivered"}[10m])) == 0
          unless max by (job, subscription) (shf_subscription_state{state="paused"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} has a backlog and delivers nothing"
          runbook: docs/runbook.md#the-backlog-grows

      - alert: ShfNewDeadLetters
        expr: sum by (job, subscription) (increase(shf_deliveries_total{outcome="dead"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subscription }} has dead-lettered messages"
          runbook: docs/runbook.md#new-dead-letters

      # increase() alone misses a loss that a process finds at startup: its first sample is already above 0.
      - alert: ShfMessagesLost
        expr: >
          count by (job, subscription) (
          increase(shf_lost_messages_total[15m]) > 0
          or shf_lost_messages_total > 0
          unless shf_lost_messages_total == last_over_time(shf_lost_messages_total[1d] offset 15m))
        labels: {severity: critical}
        annotations:
          summary: "The stream of {{ $labels.subscription }} removed messages before they were delivered"
          runbook: docs/runbook.md#entries-lost

      - alert: ShfLogLinesDropped
        expr: increase(shf_log_lines_dropped_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "shf at {{ $labels.instance }} cannot write its log"
          runbook: docs/runbook.md#log-lines-dropped

      - alert: ShfReloadFailed
        expr: shf_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "shf at {{ $labels.instance }} rejected its new config, and would fail to restart with it"
          runbook: docs/runbook.md#a-reload-changed-nothing
