# Adds scraping, rules and alerts for the Prometheus Operator, and the dashboard for Grafana. If your Prometheus selects
# these objects by a label, such as `release`, add that label.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitor.yaml, rules.yaml, ../../../grafana]
