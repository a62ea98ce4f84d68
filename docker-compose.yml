# A fleet on one host. docs/deployment.md explains it.
name: poolq

x-environment: &environment
  POOLQ_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD, in letters and digits}@redis:6379/0

x-service: &service
  build:
    context: .
    dockerfile: docker/Dockerfile
  environment: *environment
  depends_on:
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *service
  init: true
  restart: unless-stopped
  stop_grace_period: 5m
  healthcheck:
    test: [CMD, poolq, health]
    interval: 30s
    timeout: 20s
    start_period: 1m

services:
  redis:
    image: redis:7.4-alpine
    user: redis
    # The settings come on standard input, so the password is in no process's arguments.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<EOF
        port $$REDIS_PORT
        bind $$REDIS_BIND
        requirepass $$REDISCLI_AUTH
        appendonly yes
        appendfsync everysec
        save ""
        maxmemory $$REDIS_MAXMEMORY
        maxmemory-policy noeviction
        EOF
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD, in letters and digits}
      REDIS_PORT: "6379"
      REDIS_BIND: 0.0.0.0
      REDIS_MAXMEMORY: ${REDIS_MAXMEMORY:-2gb}
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis-data:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli -p $$REDIS_PORT ping | grep -q PONG]
      interval: 2s
      timeout: 3s
      retries: 30
    restart: unless-stopped

  worker:
    <<: *worker
    command: [poolq, worker, -d, CPU]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      dockerfile: docker/Dockerfile.gpu
    command: [poolq, worker, -d, GPU.0]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  producer:
    <<: *service
    command:
      [poolq, submit, examples/cell.png, examples/retina.jpg, -o, out/, --overwrite,
       --mode, average, --kernel, "4", --ceil-mode]
    volumes:
      - ./examples:/home/poolq/examples:ro
      - outputs:/home/poolq/out

volumes:
  redis-data:
  outputs:
