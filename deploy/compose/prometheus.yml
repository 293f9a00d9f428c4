global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: kvferry
    authorization: {credentials_file: /run/secrets/admin_key}
    static_configs: [{targets: ["kvferry:8000"]}]
