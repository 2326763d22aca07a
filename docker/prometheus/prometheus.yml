# Compose and `make stack` both use this configuration. The rules need a scrape at least every 15 s.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yml]

scrape_configs:
  - job_name: feedline
    # Each address of the name is a server. `make stack` replaces this look-up with its own server.
    dns_sd_configs:
      - {names: [feedline], type: A, port: 9051, refresh_interval: 5s}
    # The rules take the servers of one namespace to be one fleet.
    relabel_configs:
      - {target_label: namespace, replacement: local}
