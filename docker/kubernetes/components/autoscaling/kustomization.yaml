# Needs the `monitoring` component, and prometheus-adapter with adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml]
patches:
  # Otherwise each `apply` would undo the autoscaler's work.
  - target: {kind: Deployment}
    patch: |
      - {op: remove, path: /spec/replicas}
  # The rule counts every pod, so the autoscaler would keep a rollout's extra ones, and the rollout would add more.
  - target: {kind: Deployment}
    patch: |
      - op: replace
        path: /spec/strategy/rollingUpdate
        value: {maxSurge: 0, maxUnavailable: 1}
