# A server, a trainer, Prometheus and Grafana. In this folder:
#
#   docker compose up                       on demo data
#   DATA=~/photos docker compose up         on yours
#   docker compose up --scale replica=2     with two more servers
#
# See docs/deployment.md.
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
  # Makes a random token and a password for Grafana, draws the demo data, and exits.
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
    volumes: ["token:/secrets/feedline:ro"]
    restart: on-failure
    depends_on:
      feedline: {condition: service_healthy}

  prometheus:
    <<: *confined
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: on-failure

  grafana:
    <<: *confined
    image: docker.io/grafana/grafana:12.2.0
    read_only: false
    group_add: ["10001"]  # To read its password.
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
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
