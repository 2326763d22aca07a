# Runs a server, an example trainer, Prometheus and Grafana. Run these commands in this folder:
#
#   docker compose up                       serves demo data
#   DATA=~/photos docker compose up         serves your data, which is mounted read-only
#   docker compose up --scale replica=2     adds two servers
#   docker compose down --volumes           deletes the token, Grafana's password, the cache and the metrics
#
# The ports are published on loopback only, so the stack uses no TLS:
#
#   50051   The server. Get its token with: docker compose exec -T feedline cat /secrets/feedline/token
#   9051    The status page. Give any user name, and the token as the password.
#   3000    Grafana, as `admin`. Get the password with: docker compose exec grafana cat /secrets/grafana/password
#   9090    Prometheus. Its alerts are shown but not sent, because the stack has no Alertmanager.
#
# These variables are optional:
#
#   DATA           The folder to serve. A relative path starts from this folder.
#   PIPELINES      A pipeline file or a table in DATA, to serve instead of the folder.
#   DATA_GROUP     The number of a group that may read DATA, if user 10001 may not: for example, $(id -g).
#   STEP_SECONDS   How long the example trainer takes for a batch. The default is 0.1, and 0 makes it wait for data.
#
# The servers also get FEEDLINE_LABELS, FEEDLINE_LOG_FORMAT, FEEDLINE_MEMORY and FEEDLINE_THREADS if those are set.
# To decode on a GPU, see compose.gpu.yaml, which also passes on FEEDLINE_GPU_MEMORY.
name: feedline

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *confined
  extends:
    file: server.yaml
    service: server${DATA:+-with-data}
  depends_on:
    setup: {condition: service_completed_successfully}

x-example: &example
  <<: *confined
  build: {context: .., dockerfile: docker/Dockerfile, target: examples}

services:
  # This service makes a random token and a password for Grafana, draws the demo data, and exits.
  setup:
    <<: *example
    command: [./setup.sh]
    network_mode: none
    volumes:
      - demo:/data
      - token:/secrets/feedline
      - grafana-password:/secrets/grafana

  feedline:
    <<: *server
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9051:9051"]

  # Only one container can have a fixed port, so further servers are a service of their own, on any free ports. They
  # answer to the same name, which is how the trainer and Prometheus find them.
  replica:
    <<: *server
    scale: 0
    ports: ["127.0.0.1::50051", "127.0.0.1::9051"]
    networks:
      default: {aliases: [feedline]}

  trainer:
    <<: *example
    command: [python, trainer.py, "feedline:50051", --forever, --token-file, /secrets/feedline/token, --step-seconds,
              "${STEP_SECONDS:-0.1}"]
    environment: {FEEDLINE_INSECURE: "1"}
    # In the first server's network namespace, large batches come in shared memory. Those of replicas come by gRPC.
    # The trainer loses its network when that container stops, so leave this line out to try a failover from it.
    network_mode: service:feedline
    volumes: ["token:/secrets/feedline:ro"]
    restart: on-failure
    depends_on:
      feedline: {condition: service_healthy, restart: true}

  prometheus:
    <<: *confined
    build: {context: .., dockerfile: docker/Dockerfile, target: prometheus}
    pull_policy: build  # Each `up` then takes in changes to the rules.
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["prometheus:/prometheus"]
    restart: on-failure

  grafana:
    <<: *confined
    build: {context: .., dockerfile: docker/Dockerfile, target: grafana}
    pull_policy: build
    read_only: false
    group_add: ["10001"]  # This group may read Grafana's password file.
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana-password:/secrets/grafana:ro
      - grafana:/var/lib/grafana
    restart: on-failure
    depends_on:
      setup: {condition: service_completed_successfully}

volumes:
  cache:
  demo:
  grafana:
  grafana-password:
  prometheus:
  token:
