# Alert rules for madtun. Name this file under rule_files in prometheus.yml.
# Each has a `summary` of what is wrong, and an `action` that says what to do.
groups:
  - name: madtun-service
    rules:
      # absent() would fire only once every host had gone.
      - alert: MadtunDown
        expr: last_over_time(madtun_start_time_seconds[1d]) unless madtun_start_time_seconds
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "madtund on {{ $labels.instance }} gives no metrics."
          action: "Run madtun doctor there, and see journalctl -u madtund -u madtun-metrics."

      - alert: MadtunMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~"(.*/)?madtun\\.prom"} > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "madtun's metrics on {{ $labels.instance }} are not being refreshed."
          action: "Run systemctl enable --now madtun-metrics.timer there."

      - alert: MadtunRestarting
        expr: changes(madtun_start_time_seconds[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "madtund on {{ $labels.instance }} keeps restarting."
          action: "See journalctl -u madtund for why it stops."

      - alert: MadtunReloadFailed
        expr: madtun_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "madtund on {{ $labels.instance }} refused its configuration, and runs the old one."
          action: "Run madtun reload, and mend what it lists before the service is next restarted."

      - alert: MadtunStateWriteFailing
        expr: madtun_state_files_failing > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "madtund on {{ $labels.instance }} cannot write its state."
          action: "Run madtun doctor for the error, and make state_dir writable before the service is next stopped."

  - name: madtun-ports
    rules:
      - alert: MadtunPortDown
        expr: madtun_port_active == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Port {{ $labels.port }} on {{ $labels.instance }} is not active."
          action: "Run madtun doctor, which tells a link that is down from one that no SM has brought up."

      - alert: MadtunSmDown
        expr: madtun_sm_up == 0 and madtun_port_active == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The subnet manager does not answer port {{ $labels.port }} on {{ $labels.instance }}."
          action: "If all hosts say so, restart the SM or fail it over; otherwise run madtun doctor on this one."

      - alert: MadtunSaSlow
        expr: >
          histogram_quantile(0.5,
            sum without (owner, vf) (rate(madtun_sa_response_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The SA takes over 100 ms for most requests of port {{ $labels.port }} on {{ $labels.instance }}."
          action: "Find who loads it with topk(10, rate(madtun_vf_sa_cost_total[5m])), and lower that VF's rate."

      # A table of 8 is over 90% used only when it is full, so the last free slot also counts.
      - alert: MadtunGuidTableNearlyFull
        expr: >
          (madtun_port_guid_slots_used > 1) / madtun_port_guid_slots > 0.9
            or madtun_port_guid_slots - (madtun_port_guid_slots_used > 1) <= 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.port }} on {{ $labels.instance }} has few GUID slots left."
          action: "Delete VFs that are not in use, or put new ones on another port."

  - name: madtun-vfs
    rules:
      # The port's own alerts cover the first two reasons, and the third is the operator's doing.
      - alert: MadtunVfInactive
        expr: madtun_vf_inactive{reason!~"link_down|no_sm|suspended"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "VF {{ $labels.vf }} on {{ $labels.instance }} is not active: {{ $labels.reason }}."
          action: "Run madtun vf show {{ $labels.vf }}, which prints the cause and the remedy."

      - alert: MadtunVfThrottled
        expr: rate(madtun_vf_throttled_seconds_total[5m]) > 0.5
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "VF {{ $labels.vf }} on {{ $labels.instance }} waits for its rate or window most of the time."
          action: "See what it sends with madtun trace --vf {{ $labels.vf }}; if it needs to, raise its rate or window."

      - alert: MadtunVfRefused
        expr: >
          sum without (class, direction, verdict, owner)
            (rate(madtun_mads_total{owner="vf", reason!=""}[5m])) > 10
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "VF {{ $labels.vf }} on {{ $labels.instance }} loses over 10 MADs a second to {{ $labels.reason }}."
          action: "Run madtun trace --vf {{ $labels.vf }} --reason {{ $labels.reason }} --last 20 --verbose."

      - alert: MadtunVfQuotaNearlyFull
        expr: madtun_vf_quota_used / (madtun_vf_quota_limit > 0) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "VF {{ $labels.vf }} on {{ $labels.instance }} has nearly as many {{ $labels.quota }} as it may."
          action: "Find out whether its guest leaks them; if not, raise the VF's max_ key, which all but attachments have."

      - alert: MadtunVfMemoryNearlyFull
        expr: madtun_vf_memory_bytes / madtun_vf_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "VF {{ $labels.vf }} on {{ $labels.instance }} holds nearly all the memory that it may."
          action: "See madtun top for what it has many of; if that is as it should be, raise max_memory_mib."
