# Alerting rules for Prometheus, for those who would rather page from there than from changeover's
# own receivers. Scrape every service's metrics port under the job `changeover`.
groups:
  - name: changeover
    rules:
      # What changeover cannot say of itself.
      - alert: ChangeoverServiceDown
        expr: up{job="changeover"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so what it watches raises no alert."
      - alert: ChangeoverNotScraped
        expr: absent(changeover_cluster_connected)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No bounce service leads, or none is scraped.
      - alert: ChangeoverBug
        expr: increase(changeover_bugs_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} met a bug; its log has the traceback."

      # Its own alerts. It has done the waiting already.
      - alert: ChangeoverAppDown
        expr: changeover_alert_firing{alert=~"ChangeoverAppBelowFloor|ChangeoverMassFailure"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.alert }}: see `changeover explain {{ $labels.app }}`."
      - alert: ChangeoverClusterDisconnected
        expr: changeover_alert_firing{alert="ChangeoverClusterDisconnected"}
        labels: {severity: critical}
        annotations:
          summary: "No task on cluster {{ $labels.cluster }} is watched or replaced."
      - alert: ChangeoverNeedsAttention
        expr: >-
          changeover_alert_firing{
            alert!~"ChangeoverAppBelowFloor|ChangeoverMassFailure|ChangeoverClusterDisconnected"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.alert }}: see `changeover explain {{ or $labels.app $labels.host }}`."

      # What it leaves to you, since a pause is no fault.
      - alert: ChangeoverRolloutForgotten
        expr: changeover_app_rollout_state{state=~"paused|awaiting_pulse"} == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.app }} has been {{ $labels.state }} for a day."
