apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus  # The dashboard refers to the data source by this uid.
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s  # This must equal Prometheus's scrape interval.
