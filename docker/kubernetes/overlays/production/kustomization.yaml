# Runs the servers with TLS, monitoring and autoscaling.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: feedline
resources: [../../base]
components:
  - ../../components/tls
  - ../../components/monitoring
  - ../../components/autoscaling
images:
  - {name: feedline, newName: registry.example.com/feedline, newTag: 0.1.0}
patches:
  # Name a storage class that supports ReadWriteMany and flock, which a cluster's default seldom does.
  - target: {kind: PersistentVolumeClaim, name: feedline-cache}
    patch: |
      - {op: add, path: /spec/storageClassName, value: your-shared-storage}
