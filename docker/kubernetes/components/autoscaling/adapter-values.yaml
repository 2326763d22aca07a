# Give these values to the Helm chart of prometheus-adapter, which provides the autoscaler's metric.
rules:
  external:
    - seriesQuery: namespace:feedline_servers:wanted
      resources:
        overrides:
          namespace: {resource: namespace}
      name: {matches: ^.*$, as: feedline_servers_wanted}
      metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
