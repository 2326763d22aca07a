# Adds an autoscaler, which needs the `monitoring` component and prometheus-adapter with adapter-values.yaml. It adds
# servers only while trainers wait for decoding, so add them by hand if the servers' network links are full.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml]
patches:
  # The number of replicas is removed, or each `apply` would undo the autoscaler's work.
  - target: {kind: Deployment}
    patch: |
      - {op: remove, path: /spec/replicas}
  # A rollout must add no pods. The rule counts every pod, so the autoscaler would keep them, and the fleet would grow.
  - target: {kind: Deployment}
    patch: |
      - op: replace
        path: /spec/strategy/rollingUpdate
        value: {maxSurge: 0, maxUnavailable: 1}
