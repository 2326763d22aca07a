# Runs the `production` set-up on GPUs. The image must have been built with DEVICE=gpu.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: feedline
resources: [../../base]
components:
  - ../../components/tls
  - ../../components/monitoring
  - ../../components/autoscaling
  - ../../components/gpu
images:
  - {name: feedline, newName: registry.example.com/feedline, newTag: 0.1.0-gpu}
patches:
  # Name a storage class that supports ReadWriteMany and flock, which a cluster's default seldom does.
  - target: {kind: PersistentVolumeClaim, name: feedline-cache}
    patch: |
      - {op: add, path: /spec/storageClassName, value: your-shared-storage}
