# Values for the Helm chart of prometheus-adapter, which hands the autoscaler its metric.
rules:
  external:
    - seriesQuery: namespace:feedline_servers:wanted
      resources:
        overrides:
          namespace: {resource: namespace}
      name: {matches: ^.*$, as: feedline_servers_wanted}
      metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
