# The servers of compose.yaml, which takes the second form if DATA is set.
services:
  server:
    build: {context: .., dockerfile: docker/Dockerfile, target: server}
    command: [serve, "/data/${PIPELINES:-}"]
    environment:
      FEEDLINE_TOKEN_FILE: /secrets/feedline/token
      FEEDLINE_INSECURE: "1"  # No TLS, since the stack's network and its ports are on this machine alone.
      # These are passed on if they are set.
      FEEDLINE_LABELS:
      FEEDLINE_LOG_FORMAT:
      FEEDLINE_MEMORY:
      FEEDLINE_THREADS:
    volumes:
      - demo:/data:ro
      - cache:/cache
      - token:/secrets/feedline:ro
    stop_grace_period: 30s  # The server drains for up to 20.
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
