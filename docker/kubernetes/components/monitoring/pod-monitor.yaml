apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: feedline
spec:
  jobLabel: app.kubernetes.io/name  # The rules look for the job `feedline`.
  selector:
    matchLabels: {app.kubernetes.io/name: feedline, app.kubernetes.io/component: server}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 10s}
