rule_files: [alerts.yaml]
tests:
  - name: each failure fires its alert, and a busy or a paused subscription fires none
    interval: 1m
    input_series:
      - {series: 'up{job="shf", instance="a"}', values: '0x30'}
      - {series: 'shf_config_last_reload_successful{instance="b"}', values: '0x30'}
      - {series: 'shf_broker_attached{subscription="disconnected"}', values: '0x30'}
      - {series: 'shf_endpoint_up{subscription="down"}', values: '0x30'}
      - {series: 'shf_subscription_state{subscription="full", state="dead-letter store refusing"}', values: 1x30}
      - {series: 'shf_oldest_message_age_seconds{subscription="old"}', values: 0+60x30}
      - {series: 'shf_deliveries_total{subscription="dead-lettering", outcome="dead"}', values: 0+1x30}
      - {series: 'shf_backlog_messages{subscription="stalled"}', values: 5x30}
      - {series: 'shf_deliveries_total{subscription="stalled", outcome="delivered"}', values: 7x30}
      - {series: 'shf_backlog_messages{subscription="paused"}', values: 5x30}
      - {series: 'shf_deliveries_total{subscription="paused", outcome="delivered"}', values: 7x30}
      - {series: 'shf_subscription_state{subscription="paused", state="paused"}', values: 1x30}
      - {series: 'shf_backlog_messages{subscription="busy"}', values: 5x30}
      - {series: 'shf_deliveries_total{subscription="busy", outcome="delivered"}', values: 0+9x30}
      - {series: 'shf_deliveries_total{subscription="busy", outcome="dead"}', values: 3x30}
      - {series: 'shf_broker_attached{subscription="busy"}', values: 1x30}
      - {series: 'shf_endpoint_up{subscription="busy"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, subscription) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples:
          - {labels: '{alertname="ShfDown"}', value: 1}
          - {labels: '{alertname="ShfReloadFailed"}', value: 1}
          - {labels: '{alertname="ShfDetached", subscription="disconnected"}', value: 1}
          - {labels: '{alertname="ShfEndpointDown", subscription="down"}', value: 1}
          - {labels: '{alertname="ShfDeadLetterStoreRefusing", subscription="full"}', value: 1}
          - {labels: '{alertname="ShfMessagesOld", subscription="old"}', value: 1}
          - {labels: '{alertname="ShfNewDeadLetters", subscription="dead-lettering"}', value: 1}
          - {labels: '{alertname="ShfStalled", subscription="stalled"}', value: 1}

  - name: a persistent or intermittent bad state fires, and a brief one does not
    interval: 1m
    input_series:
      - {series: 'shf_subscription_state{subscription="failing", state="failing"}', values: 1x8}
      - {series: 'shf_subscription_state{subscription="intermittent", state="failing"}', values: 1 stale 1 stale 1 stale 1 stale 1}
      - {series: 'shf_subscription_state{subscription="brief", state="failing"}', values: _ _ 1 1 stale}
      - {series: 'shf_subscription_state{subscription="running", state="running"}', values: 1x8}
      - {series: 'shf_subscription_state{subscription="crashed", state="crashed"}', values: 1x8}
      - {series: 'shf_subscription_state{instance="a", subscription="x", state="no file descriptor"}', values: 1x8}
      - {series: 'shf_subscription_state{instance="a", subscription="y", state="no file descriptor"}', values: 1x8}
      - {series: 'shf_log_lines_dropped_total{instance="b"}', values: 0+5x8}
      - {series: 'shf_log_lines_dropped_total{instance="c"}', values: 7x8}
    promql_expr_test:
      - expr: count by (alertname, subscription, instance) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="ShfFailing", subscription="failing"}', value: 1}
          - {labels: '{alertname="ShfFailing", subscription="intermittent"}', value: 1}
          - {labels: '{alertname="ShfWorkerCrashing", subscription="crashed"}', value: 1}
          - {labels: '{alertname="ShfNoFileDescriptor", instance="a"}', value: 1}
          - {labels: '{alertname="ShfLogLinesDropped", instance="b"}', value: 1}

  - name: a loss in the last 15 minutes fires, also if it precedes the first scrape, and an older one does not
    interval: 1m
    input_series:
      - {series: 'shf_lost_messages_total{subscription="while running"}', values: 0x50 90x9}
      - {series: 'shf_lost_messages_total{subscription="new process"}', values: _x51 90x9}
      - {series: 'shf_lost_messages_total{subscription="restarted"}', values: 0x10 stale _x39 90x9}
      - {series: 'shf_lost_messages_total{subscription="since stopped"}', values: 0x50 90 stale}
      - {series: 'shf_lost_messages_total{subscription="no loss"}', values: _x51 0x9}
      - {series: 'shf_lost_messages_total{subscription="old loss"}', values: 0x10 90x49}
      - {series: 'shf_lost_messages_total{subscription="old loss, failed scrapes"}', values: 90x39 stale _x10 90x9}
    promql_expr_test:
      - expr: count by (alertname, subscription) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ShfMessagesLost", subscription="while running"}', value: 1}
          - {labels: '{alertname="ShfMessagesLost", subscription="new process"}', value: 1}
          - {labels: '{alertname="ShfMessagesLost", subscription="restarted"}', value: 1}
          - {labels: '{alertname="ShfMessagesLost", subscription="since stopped"}', value: 1}
