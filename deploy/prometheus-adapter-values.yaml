# Helm values for prometheus-adapter, which hands the scaling signals to the autoscalers.
# Prometheus must label each series with its `namespace` and `pod`.
rules:
  custom:
    - seriesQuery: kvrelay_pool_use_ratio{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
  external:
    - seriesQuery: kvrelay_queued_prompt_tokens{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: kvrelay_decode_queued_prompt_tokens{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
