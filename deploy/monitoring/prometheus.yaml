# For a run on this machine with monitor.port=9464.
global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: burnish
    static_configs:
      - targets: ["127.0.0.1:9464"]
