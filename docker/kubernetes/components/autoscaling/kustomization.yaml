# Needs the `monitoring` component, and prometheus-adapter with adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [autoscaler.yaml]
patches:
  # Otherwise each `apply` would undo the autoscaler's work.
  - target: {kind: Deployment}
    patch: |
      - {op: remove, path: /spec/replicas}
