# kvferry with Prometheus and Grafana on one machine, reachable only from it:
#   export KVFERRY_ADMIN_KEY=$(openssl rand -hex 24)
#   docker compose -f deploy/compose.yaml up
# For GPUs, add -f deploy/compose/gpu.yaml. Grafana's user is `admin`, and its first password is that key.
name: kvferry

services:
  kvferry:
    image: kvferry:0.1.0
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host=0.0.0.0, --data-dir=/data]
    environment:
      KVFERRY_ADMIN_KEY: ${KVFERRY_ADMIN_KEY:?Set it to a random key}
      KVFERRY_API_KEY:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes: ["data:/data", "models:/models"]
    shm_size: 2gb
    init: true
    stop_grace_period: 45s
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
      interval: 10s
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    secrets: [admin_key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/admin_key
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./compose/datasource.yml:/etc/grafana/provisioning/datasources/kvferry.yml:ro
      - ./compose/dashboards.yml:/etc/grafana/provisioning/dashboards/kvferry.yml:ro
      - ./grafana/dashboards:/etc/grafana/kvferry:ro
      - grafana:/var/lib/grafana
    secrets: [admin_key]
    restart: unless-stopped

secrets:
  admin_key: {environment: KVFERRY_ADMIN_KEY}

volumes: {data: {}, models: {}, prometheus: {}, grafana: {}}
