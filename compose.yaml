# docker compose up [--scale prefill=2 --scale decode=3]
#
# A file named .env can set MODEL, PORT, HF_TOKEN, and any flag as KVRELAY_<FLAG>.
name: kvrelay

x-environment: &environment
  KVRELAY_REDIS_URL: redis://redis:6379/0
  KVRELAY_CLUSTER_SECRET_FILE: /secret/cluster
  KVRELAY_HOST: 0.0.0.0
  KVRELAY_PORT: "8000"

x-service: &service
  build: .
  environment: *environment
  env_file:
    - path: .env
      required: false
  volumes:
    - models:/models
    - secret:/secret:ro
  depends_on:
    secret:
      condition: service_completed_successfully
    redis:
      condition: service_healthy
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/ready")
    interval: 5s
    timeout: 5s
    start_period: 30m # the first start downloads the model
  restart: unless-stopped
  stop_grace_period: 40s # longer than --drain-timeout-seconds
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Writes the cluster's secret to a volume at the first start, and exits.
  secret:
    build: .
    command: [kvrelay, secret, /secret/cluster]
    volumes:
      - secret:/secret
    network_mode: none

  # It persists nothing, since workers write their entries again.
  redis:
    image: redis:8-alpine
    command: [redis-server, --save, "", --protected-mode, "no"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
    restart: unless-stopped

  gateway:
    <<: *service
    command: [kvrelay, gateway, "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]
    ports:
      - "127.0.0.1:${PORT:-8000}:8000"

  prefill:
    <<: *service
    command: [kvrelay, prefill, "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]

  decode:
    <<: *service
    command: [kvrelay, decode, "${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}"]

volumes:
  models:
  secret:
