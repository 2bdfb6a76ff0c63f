# A controller with Redis, one free machine, Prometheus and Grafana. docs/deployment.md says how to start it.
name: muster

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]

x-worker: &worker
  <<: *service
  init: true
  stop_grace_period: 10m # to finish the replies that no other worker can take
  environment:
    MUSTER_CONTROLLER_ADDRESS: http://controller:8000
    MUSTER_JOIN_TOKEN: ${JOIN_TOKEN:?set it in deploy/.env}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: [worker:/data]
  depends_on: [controller]

services:
  controller:
    <<: *service
    image: muster-controller
    build: {context: .., dockerfile: deploy/docker/controller.Dockerfile}
    command: [launch-controller]
    stop_grace_period: 30s
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    environment:
      MUSTER_JOIN_TOKEN: ${JOIN_TOKEN:?set it in deploy/.env}
      MUSTER_ADMIN_KEY: ${ADMIN_KEY:?set it in deploy/.env}
      MUSTER_API_KEYS: ${METRICS_KEY:?set it in deploy/.env}
      MUSTER_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379/0
      MUSTER_ADVERTISE_ADDRESS: ${PUBLIC_URL:-http://controller:8000}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: [controller:/data]
    depends_on: [redis]

  worker:
    <<: *worker
    image: muster-worker-cpu
    build: {context: .., dockerfile: deploy/docker/worker.Dockerfile}
    command: [launch-worker]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: muster-worker-cuda
    build: {context: .., dockerfile: deploy/docker/worker.Dockerfile, args: {DEVICE: cuda}}
    command: [launch-worker]
    shm_size: 2gb # NCCL's ranks talk through it
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  redis:
    <<: *service
    image: redis:7-alpine
    user: redis
    # It keeps nothing on disk: the controller refills it.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in deploy/.env}"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    secrets: [metrics-key]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/muster.json
    volumes:
      - ./monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/muster.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/muster.yml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/muster.json:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

secrets:
  metrics-key: {environment: METRICS_KEY}

volumes:
  controller:
  worker:
  prometheus:
  grafana:
