# Gives one GPU to each server, and one to the warm Job, which has the servers' settings. The cluster needs NVIDIA's
# device plugin.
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
  # A rollout stops an old server first, since there may be no GPU to spare for a new one beside it.
  - target: {kind: Deployment}
    patch: |
      - op: replace
        path: /spec/strategy/rollingUpdate
        value: {maxSurge: 0, maxUnavailable: 1}
