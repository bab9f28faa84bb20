# For `promtool test rules`. In each test, "bad" is a host whose alert must fire, and "good" one that
# comes as near to it as a sound host can. Samples are a minute apart.
rule_files: [../../integrations/prometheus/madtun-alerts.yml]

tests:
  - name: the service
    interval: 1m
    input_series:
      - {series: 'madtun_start_time_seconds{instance="good"}', values: 1x20 2x20}
      - {series: 'madtun_start_time_seconds{instance="gone"}', values: 1x20 stale}
      - {series: 'madtun_start_time_seconds{instance="flapping"}', values: 1+1x40}
      - {series: 'madtun_last_reload_successful{instance="bad"}', values: 1x10 0x30}
      - {series: 'madtun_last_reload_successful{instance="good"}', values: 0x25 1x15}
      - {series: 'madtun_state_files_failing{instance="bad"}', values: 0x10 1x30}
      - {series: 'madtun_state_files_failing{instance="good"}', values: 0x29 1}
      - series: 'node_textfile_mtime_seconds{instance="bad",file="/var/lib/x/madtun.prom"}'
        values: 0x40
      - {series: 'node_textfile_mtime_seconds{instance="good",file="madtun.prom"}', values: 0+60x40}
      - {series: 'node_textfile_mtime_seconds{instance="good",file="other.prom"}', values: 0x40}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, vf) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="MadtunDown",instance="gone"}', value: 1}
          - {labels: '{alertname="MadtunRestarting",instance="flapping"}', value: 1}
          - {labels: '{alertname="MadtunReloadFailed",instance="bad"}', value: 1}
          - {labels: '{alertname="MadtunStateWriteFailing",instance="bad"}', value: 1}
          - {labels: '{alertname="MadtunMetricsStale",instance="bad"}', value: 1}

  - name: a port that is down, and an SM that is, each give one alert
    interval: 1m
    input_series:
      - {series: 'madtun_port_active{instance="unplugged",port="ib"}', values: 0x10}
      - {series: 'madtun_sm_up{instance="unplugged",port="ib"}', values: 0x10}
      - {series: 'madtun_vf_inactive{instance="unplugged",vf="a",reason="link_down"}', values: 1x10}
      - {series: 'madtun_port_active{instance="bad",port="ib"}', values: 1x10}
      - {series: 'madtun_sm_up{instance="bad",port="ib"}', values: 0x10}
      - {series: 'madtun_vf_inactive{instance="bad",vf="a",reason="no_sm"}', values: 1x10}
      - {series: 'madtun_port_active{instance="good",port="ib"}', values: 1x10}
      - {series: 'madtun_sm_up{instance="good",port="ib"}', values: 1x9 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="MadtunPortDown",instance="unplugged"}', value: 1}
          - {labels: '{alertname="MadtunSmDown",instance="bad"}', value: 1}

  - name: a throttled tenant is not a slow SA
    interval: 1m
    input_series:
      - {series: 'madtun_sa_response_seconds_bucket{instance="bad",le="0.1"}', values: 0+1x30}
      - {series: 'madtun_sa_response_seconds_bucket{instance="bad",le="0.25"}', values: 0+30x30}
      - {series: 'madtun_sa_response_seconds_bucket{instance="bad",le="+Inf"}', values: 0+30x30}
      - {series: 'madtun_sa_response_seconds_bucket{instance="good",le="0.1"}', values: 0+20x30}
      - {series: 'madtun_sa_response_seconds_bucket{instance="good",le="0.25"}', values: 0+30x30}
      - {series: 'madtun_sa_response_seconds_bucket{instance="good",le="+Inf"}', values: 0+30x30}
      - {series: 'madtun_vf_throttled_seconds_total{instance="good",vf="bad"}', values: 0+50x30}
      - {series: 'madtun_vf_throttled_seconds_total{instance="good",vf="good"}', values: 0+20x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="MadtunSaSlow",instance="bad"}', value: 1}
          - {labels: '{alertname="MadtunVfThrottled",instance="good",vf="bad"}', value: 1}

  - name: limits
    interval: 1m
    input_series:
      - {series: 'madtun_port_guid_slots_used{instance="bad"}', values: 30x20}
      - {series: 'madtun_port_guid_slots{instance="bad"}', values: 32x20}
      - {series: 'madtun_port_guid_slots_used{instance="good"}', values: 28x20}
      - {series: 'madtun_port_guid_slots{instance="good"}', values: 32x20}
      - {series: 'madtun_port_guid_slots_used{instance="bad8"}', values: 7x20}
      - {series: 'madtun_port_guid_slots{instance="bad8"}', values: 8x20}
      - {series: 'madtun_port_guid_slots_used{instance="good8"}', values: 6x20}
      - {series: 'madtun_port_guid_slots{instance="good8"}', values: 8x20}
      - {series: 'madtun_port_guid_slots_used{instance="no aliases"}', values: 1x20}
      - {series: 'madtun_port_guid_slots{instance="no aliases"}', values: 1x20}
      - {series: 'madtun_port_guid_slots_used{instance="roce"}', values: 0x20}
      - {series: 'madtun_port_guid_slots{instance="roce"}', values: 0x20}
      - {series: 'madtun_vf_memory_bytes{vf="bad"}', values: 95x20}
      - {series: 'madtun_vf_memory_limit_bytes{vf="bad"}', values: 100x20}
      - {series: 'madtun_vf_memory_bytes{vf="good"}', values: 85x20}
      - {series: 'madtun_vf_memory_limit_bytes{vf="good"}', values: 100x20}
      - {series: 'madtun_vf_quota_used{vf="bad",quota="groups"}', values: 128x20}
      - {series: 'madtun_vf_quota_limit{vf="bad",quota="groups"}', values: 128x20}
      - {series: 'madtun_vf_quota_used{vf="good",quota="groups"}', values: 100x20}
      - {series: 'madtun_vf_quota_limit{vf="good",quota="groups"}', values: 128x20}
      - {series: 'madtun_vf_quota_used{vf="good",quota="services"}', values: 1x20}
      - {series: 'madtun_vf_quota_limit{vf="good",quota="services"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="MadtunGuidTableNearlyFull",instance="bad"}', value: 1}
          - {labels: '{alertname="MadtunGuidTableNearlyFull",instance="bad8"}', value: 1}
          - {labels: '{alertname="MadtunVfMemoryNearlyFull",vf="bad"}', value: 1}
          - {labels: '{alertname="MadtunVfQuotaNearlyFull",vf="bad"}', value: 1}

  - name: VFs that are inactive or refused
    interval: 1m
    input_series:
      - {series: 'madtun_vf_inactive{instance="h",vf="bad",reason="pkey_missing"}', values: 1x30}
      - {series: 'madtun_vf_inactive{instance="h",vf="good",reason="suspended"}', values: 1x30}
      - {series: 'madtun_mads_total{owner="vf",vf="bad",class="SA",reason="no_path"}', values: 0+400x30}
      - {series: 'madtun_mads_total{owner="vf",vf="bad",class="CM",reason="no_path"}', values: 0+400x30}
      - {series: 'madtun_mads_total{owner="vf",vf="good",reason="no_path"}', values: 0+400x30}
      - {series: 'madtun_mads_total{owner="vf",vf="good",verdict="forward"}', values: 0+9000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="MadtunVfInactive",instance="h",vf="bad"}', value: 1}
          - {labels: '{alertname="MadtunVfRefused",vf="bad"}', value: 1}
    alert_rule_test:
      - alertname: MadtunVfInactive
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: h, vf: bad, reason: pkey_missing, severity: warning}
            exp_annotations:
              summary: "VF bad on h is not active: pkey_missing."
              action: "Run madtun vf show bad, which prints the cause and the remedy."
