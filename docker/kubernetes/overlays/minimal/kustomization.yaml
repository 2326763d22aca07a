# Runs two servers with a token, and needs nothing installed in the cluster. Each server fills a cache of its own.
# There is no TLS, so trainers need FEEDLINE_INSECURE=1.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: feedline
resources: [../../base]
images:
  - {name: feedline, newName: registry.example.com/feedline, newTag: 0.1.0}
patches:
  - patch: |
      {$patch: delete, apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: feedline-cache}}
  - patch: |
      {$patch: delete, apiVersion: batch/v1, kind: Job, metadata: {name: feedline-warm}}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: feedline
      spec:
        template:
          spec:
            volumes:
              - {name: cache, persistentVolumeClaim: null, emptyDir: {}}
