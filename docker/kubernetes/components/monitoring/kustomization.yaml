# Scraping, rules and alerts for the Prometheus Operator, and the dashboard for Grafana.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [pod-monitor.yaml, rules.yaml, ../../../grafana]
