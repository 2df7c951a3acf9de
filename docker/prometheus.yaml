global:
  scrape_interval: 5s

scrape_configs:
  - job_name: octavo
    static_configs:
      - targets: ["octavo:8000"]
