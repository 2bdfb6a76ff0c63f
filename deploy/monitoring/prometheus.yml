global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # List every controller and gateway: each counts its own requests. Workers need no entry.
  - job_name: muster
    authorization:
      credentials_file: /run/secrets/metrics-key
    static_configs:
      - targets: ["controller:8000"]
