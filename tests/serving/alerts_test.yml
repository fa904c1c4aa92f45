# For `promtool test rules`. Each rule fires for the instance "ill", and none for "well".
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fedbeam", instance="ill"}', values: 0x60}
      - {series: 'up{job="fedbeam", instance="well"}', values: 1x60}
      - {series: 'fedbeam_open_round_stalled{instance="ill"}', values: 1x60}
      - {series: 'fedbeam_open_round_stalled{instance="well"}', values: 0x57 1 1 1}
      - {series: 'fedbeam_errors_total{instance="ill", kind="job"}', values: 0+1x60}
      - {series: 'fedbeam_errors_total{instance="well", kind="job"}', values: 0x49 1x10}
      - {series: 'fedbeam_accepted_uploads_total{instance="ill"}', values: 0+100x60}
      - {series: 'fedbeam_accepted_uploads_total{instance="well"}', values: 0+100x60}
      - {series: 'fedbeam_rejected_uploads_total{instance="ill", kind="outlier"}', values: 0+20x60}
      - {series: 'fedbeam_rejected_uploads_total{instance="ill", kind="other"}', values: 0+20x60}
      - {series: 'fedbeam_rejected_uploads_total{instance="well", kind="other"}', values: 0+30x60}
      - {series: 'fedbeam_late_uploads_total{instance="ill"}', values: 0+20x60}
      - {series: 'fedbeam_late_uploads_total{instance="well"}', values: 0+5x60}
      - {series: 'fedbeam_refused_keys_total{instance="ill"}', values: 0+5x60}
      - {series: 'fedbeam_refused_keys_total{instance="well"}', values: 0x50 3x9}
      - {series: 'fedbeam_privacy_epsilon{instance="ill"}', values: 7.5x60}
      - {series: 'fedbeam_privacy_epsilon{instance="well"}', values: 7x60}
      - {series: 'fedbeam_privacy_max_epsilon{instance="ill"}', values: 8x60}
      - {series: 'fedbeam_privacy_max_epsilon{instance="well"}', values: 8x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{instance="ill"}', value: 7}]
