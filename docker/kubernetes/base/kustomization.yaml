# You bring the Secret `feedline-token` and the claim `feedline-data`. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [servers.yaml, service.yaml, disruption-budget.yaml, cache.yaml, warm.yaml]
labels:
  - pairs: {app.kubernetes.io/name: feedline}
    includeSelectors: true

# The servers and the warm Job share these, so that the Job makes the caches that the servers look for. Any flag can be
# added as FEEDLINE_<FLAG>, and a change restarts the servers one by one.
configMapGenerator:
  - name: feedline
    literals:
      - DATA=/data
      - FEEDLINE_LOG_FORMAT=json
