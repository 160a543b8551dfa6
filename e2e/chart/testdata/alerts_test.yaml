# For promtool test rules. Card "idle" is mostly booked by pods that have been idle for over six hours.
rule_files: [../../../charts/gpuslice/monitoring/alerts.yaml]
tests:
- interval: 1m
  input_series:
  - {series: 'gpuslice_card_info{node="n", uuid="idle", model="T4"}', values: 1x20}
  - {series: 'gpuslice_container_card_equivalents{node="n", uuid="idle", namespace="red", pod="a"}', values: 0.25x20}
  - {series: 'gpuslice_container_idle_seconds{node="n", uuid="idle", namespace="red", pod="a"}', values: 30000+60x20}
  - {series: 'gpuslice_container_card_equivalents{node="n", uuid="idle", namespace="blue", pod="b"}', values: 0.25x20}
  - {series: 'gpuslice_container_idle_seconds{node="n", uuid="idle", namespace="blue", pod="b"}', values: 21000+60x20}
  # Most of this one is booked by a pod that works.
  - {series: 'gpuslice_card_info{node="n", uuid="busy", model="L4"}', values: 1x20}
  - {series: 'gpuslice_container_card_equivalents{node="n", uuid="busy", namespace="red", pod="c"}', values: 0.75x20}
  - {series: 'gpuslice_container_idle_seconds{node="n", uuid="busy", namespace="red", pod="c"}', values: 0x20}
  - {series: 'gpuslice_container_card_equivalents{node="n", uuid="busy", namespace="red", pod="d"}', values: 0.25x20}
  - {series: 'gpuslice_container_idle_seconds{node="n", uuid="busy", namespace="red", pod="d"}', values: 30000+60x20}
  # For five minutes after its level changes, Prometheus may have two series of a card.
  - {series: 'gpuslice_card_info{node="n", uuid="busy", model="L4", memory_level="Gate"}', values: 1x20}
  alert_rule_test:
  - {eval_time: 5m, alertname: GPUSliceCardBookedButIdle}
  - eval_time: 15m
    alertname: GPUSliceCardBookedButIdle
    exp_alerts:
    - exp_labels: {severity: info, node: "n", uuid: idle}
      exp_annotations:
        summary: 50% of card idle of n is booked by pods that have been idle for six hours. Run kubectl gpuslice top pods -A --sort-by idle.
  promql_expr_test:
  - expr: namespace_model:gpuslice_container_card_equivalents:sum
    eval_time: 15m
    exp_samples:
    - {labels: 'namespace_model:gpuslice_container_card_equivalents:sum{namespace="red", model="T4"}', value: 0.25}
    - {labels: 'namespace_model:gpuslice_container_card_equivalents:sum{namespace="red", model="L4"}', value: 1}
    - {labels: 'namespace_model:gpuslice_container_card_equivalents:sum{namespace="blue", model="T4"}', value: 0.25}
