#!/bin/sh
# Fills the volumes of the Compose stack. The script runs at every `up`, and keeps existing files.
set -eu

for secret in /secrets/feedline/token /secrets/grafana/password; do
    if [ ! -s $secret ]; then
        (umask 027 && python -c 'import secrets; print(secrets.token_hex(24))' >$secret)
    fi
done
python /opt/examples/shapes.py /data

cat <<'END'
Status page  http://localhost:9051  any user; the password: docker compose exec feedline cat /secrets/feedline/token
Grafana      http://localhost:3000  user admin; the password: docker compose exec grafana cat /secrets/grafana/password
Prometheus   http://localhost:9090
END
