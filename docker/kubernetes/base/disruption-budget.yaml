apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: feedline
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: server}
