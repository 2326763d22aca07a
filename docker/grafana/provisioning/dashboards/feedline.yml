apiVersion: 1
providers:
  - name: Feedline
    type: file
    options:
      path: /etc/grafana/dashboards
