# Defines the servers of compose.yaml, which extends `server-with-data` if DATA is set and `server` otherwise.
services:
  server:
    build: {context: .., dockerfile: docker/Dockerfile, target: server}
    command: [serve, "/data/${PIPELINES:-}"]
    environment:
      FEEDLINE_TOKEN_FILE: /secrets/feedline/token
      FEEDLINE_INSECURE: "1"  # TLS is not needed, since the stack's network and ports stay on this machine.
      # A variable without a value is passed on from the host if it is set there.
      FEEDLINE_LABELS:
      FEEDLINE_LOG_FORMAT:
      FEEDLINE_MEMORY:
      FEEDLINE_THREADS:
    volumes:
      - demo:/data:ro
      - cache:/cache
      - token:/secrets/feedline:ro
    stop_grace_period: 30s  # The server drains for up to 20 seconds.
    restart: on-failure:3

  server-with-data:
    extends: server
    group_add: ["${DATA_GROUP:-10001}"]
    volumes:
      - type: bind
        source: ${DATA:-.}
        target: /data
        read_only: true
        bind: {create_host_path: false}
