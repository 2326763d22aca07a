apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: feedline
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: feedline}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    # The metric is a number of servers, which docker/prometheus/rules.yml works out from the trainers' waiting.
    - type: External
      external:
        metric: {name: feedline_servers_wanted}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 120  # This outlasts the minute over which waiting is averaged.
    scaleDown:
      stabilizationWindowSeconds: 900  # This outlasts a pause for validation or a checkpoint.
