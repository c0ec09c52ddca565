# One machine, with ClickHouse and Valkey. See docs/operate/kubernetes.md.
name: rolltap

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-rolltap: &rolltap
  <<: *confined
  build: { context: .., dockerfile: deploy/Dockerfile, target: services }
  read_only: true
  tmpfs: ["/tmp:exec"]
  stop_grace_period: 55s # 30 for work under way, and 20 to flush

x-tokens: &tokens
  ROLLTAP_TOKEN: ${ROLLTAP_TOKEN:?set it to a random string, as docs/operate/kubernetes.md shows}
  ROLLTAP_ADMIN_TOKEN: ${ROLLTAP_ADMIN_TOKEN:?set it to a random string, as docs/operate/kubernetes.md shows}

x-model: &model
  ROLLTAP_MODEL: ${ROLLTAP_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  HF_TOKEN:

services:
  router:
    <<: *rolltap
    command: [router]
    environment:
      <<: [*tokens, *model]
      ROLLTAP_HTTP_PORT: "7480"
      ROLLTAP_WORKER: dns+grpc://worker:7410
      ROLLTAP_TELEMETRY: telemetry:7401
      ROLLTAP_STORE: redis://:${VALKEY_PASSWORD:?set it to random letters and digits}@valkey:6379/0
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7480:7480"]
    volumes: ["sessions:/data", "cache:/cache"]
    healthcheck: &listens # a port opens only when its service can answer
      test: [CMD, python, -c, &connect "import socket, sys; socket.create_connection((sys.argv[1], sys.argv[2]))", 127.0.0.1, "7400"]
      interval: 5s
      start_period: 30m
    depends_on:
      valkey: { condition: service_healthy }

  worker:
    <<: *rolltap
    build: { context: .., dockerfile: deploy/Dockerfile, target: worker }
    command: [worker]
    environment:
      <<: [*tokens, *model]
      ROLLTAP_TELEMETRY: telemetry:7401
    shm_size: 1g
    volumes: ["cache:/cache"]
    healthcheck:
      <<: *listens
      test: [CMD, python, -c, *connect, 127.0.0.1, "7410"]

  telemetry:
    <<: *rolltap
    command: [telemetry]
    environment:
      <<: *tokens
      ROLLTAP_CLICKHOUSE: http://clickhouse:8123/rolltap
      ROLLTAP_CLICKHOUSE_USER: rolltap
      ROLLTAP_CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set it to random letters and digits}
    ports: ["127.0.0.1:7401:7401"]
    healthcheck:
      <<: *listens
      test: [CMD, python, -c, *connect, 127.0.0.1, "7401"]
    depends_on:
      clickhouse: { condition: service_healthy }

  ui:
    <<: *rolltap
    command: [ui]
    environment:
      <<: [*tokens, *model]
      ROLLTAP_TELEMETRY: telemetry:7401
    ports: ["127.0.0.1:7470:7470"]
    volumes: ["cache:/cache"]
    healthcheck:
      <<: *listens
      test: [CMD, python, -c, *connect, 127.0.0.1, "7470"]

  clickhouse:
    <<: *confined
    image: clickhouse/clickhouse-server:25.8
    user: "101:101"
    environment:
      CLICKHOUSE_USER: rolltap
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD}
    volumes: ["clickhouse:/var/lib/clickhouse"]
    ulimits:
      nofile: 262144
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 5s
      start_period: 10m

  valkey:
    <<: *confined
    image: valkey/valkey:9.0
    user: "999:999"
    read_only: true
    # Settings go through standard input, so that the password is in no command line.
    command:
      - sh
      - -c
      - |
        exec valkey-server - <<END
        bind 0.0.0.0
        dir /data
        save ""
        appendonly yes
        appendfsync always
        maxmemory-policy noeviction
        requirepass "$$REDISCLI_AUTH"
        END
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD}
    volumes: ["valkey:/data"]
    healthcheck:
      test: [CMD, sh, -c, "valkey-cli -h 127.0.0.1 ping | grep -q PONG"]
      interval: 5s
      start_period: 10m

volumes:
  cache:
  clickhouse:
  sessions:
  valkey:
