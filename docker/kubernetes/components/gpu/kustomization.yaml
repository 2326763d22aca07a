# One NVIDIA GPU for each server. The warm Job gets one too, since it has the servers' settings.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: feedline
    behavior: merge
    literals: [FEEDLINE_DEVICE=gpu]
patches:
  - target: {kind: Deployment|Job}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: "8", memory: 16Gi}
          limits: {memory: 16Gi, nvidia.com/gpu: "1"}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  # There may be no GPU to spare for a new server beside the old.
  - target: {kind: Deployment}
    patch: |
      - op: replace
        path: /spec/strategy/rollingUpdate
        value: {maxSurge: 0, maxUnavailable: 1}
