# Values for the prometheus-adapter Helm chart. The series need the labels namespace and pod.
rules:
  custom:
    - seriesQuery: '{__name__=~"vllm:num_requests_waiting|vllm:num_requests_running",namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        matches: ^vllm:num_(.*)$
        as: octavo_${1}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
