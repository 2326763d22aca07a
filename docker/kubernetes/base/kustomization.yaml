# Create the Secret `feedline-token` and the claim `feedline-data` first: see docs/guides/deployment.md. For data in a
# bucket, set DATA to its URL, and patch the `data` volume out and the credentials in.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [servers.yaml, service.yaml, disruption-budget.yaml, cache.yaml, warm.yaml]
labels:
  - pairs: {app.kubernetes.io/name: feedline}
    includeSelectors: true

# The servers and the warm Job share these settings, so that the Job makes the caches that the servers look for. Any
# flag can be added as FEEDLINE_<FLAG>, and a change restarts the servers one by one.
configMapGenerator:
  - name: feedline
    literals:
      - DATA=/data
      - FEEDLINE_LOG_FORMAT=json
