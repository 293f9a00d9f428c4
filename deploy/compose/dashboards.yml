apiVersion: 1
providers:
  - {name: kvferry, folder: kvferry, type: file, options: {path: /etc/grafana/kvferry}}
