# Prometheus alert rules for `fedbeam serve` and `fedbeam watch`. docs/operating.md explains them.
groups:
  - name: fedbeam
    rules:
      - alert: FedbeamDown
        expr: up{job=~"fedbeam.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key."

      - alert: FedbeamRoundStalled
        expr: fedbeam_open_round_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The open round of {{ $labels.instance }} is overdue. Check its clients."

      - alert: FedbeamErrors
        expr: increase(fedbeam_errors_total[10m]) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps failing ({{ $labels.kind }}). Its log says why."

      - alert: FedbeamManyRejections
        expr: >
          sum without (kind) (increase(fedbeam_rejected_uploads_total[1h]))
          > increase(fedbeam_accepted_uploads_total[1h]) / 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of the uploads to {{ $labels.instance }} are rejected."

      - alert: FedbeamManyLateUploads
        expr: >
          increase(fedbeam_late_uploads_total[1h])
          > increase(fedbeam_accepted_uploads_total[1h]) / 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Many uploads to {{ $labels.instance }} come late. Look for a second driver."

      - alert: FedbeamRefusedKeys
        expr: increase(fedbeam_refused_keys_total[10m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing keys. A client may hold an old one."

      - alert: FedbeamPrivacyBudgetNearlySpent
        expr: fedbeam_privacy_epsilon > 0.9 * fedbeam_privacy_max_epsilon
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has spent over 90% of its privacy budget."
