apiVersion: 1
providers:
  - name: octavo
    type: file
    options:
      path: /etc/grafana/dashboards
