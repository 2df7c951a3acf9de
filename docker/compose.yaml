# Octavo on a GPU, with Prometheus and Grafana. Every port is published on loopback alone.
name: octavo

services:
  octavo:
    image: octavo:gpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: gpu
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --shutdown-timeout=25
    stop_grace_period: 35s # the drain, and time to exit
    environment:
      - HF_TOKEN
      - OCTAVO_API_KEY # if it is unset there is no key, and if it is empty the start fails
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - models:/cache/models
      - kernels:/cache/kernels
    shm_size: 2gb # for NCCL, with --tensor-parallel-size
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches the port may look, and there is no account that may change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/octavo.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/octavo.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/octavo.yaml:ro
      - ./grafana/octavo.json:/etc/grafana/dashboards/octavo.json:ro
    restart: unless-stopped

volumes:
  models:
  kernels:
  prometheus:
