# Two servers with a token, and nothing that a cluster has to have installed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: feedline
resources: [../../base]
images:
  - {name: feedline, newName: registry.example.com/feedline, newTag: 0.1.0}
