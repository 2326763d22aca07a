# Build the server's image from the repository's root, with BuildKit, which is the default since Docker 23:
#
#   docker build -f docker/Dockerfile -t feedline .
#   docker build -f docker/Dockerfile -t feedline:gpu --build-arg DEVICE=gpu .
#
# DEVICE   `cpu` by default. `gpu` adds CUDA's libraries and sets --device gpu; run that image with `--gpus 1`.
# EXTRAS   The package's extras to install, separated by spaces. The default is `storage`.
# BASE     An image of Debian 12. It serves both devices, since CUDA comes as wheels and its driver from the host.
#
# If your pipelines import other packages, start an image FROM this one, and `pip install` them between `USER root`
# and `USER 10001`.

ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libjpeg62-turbo python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/feedline \
    && groupadd --gid 10001 feedline \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --shell /usr/sbin/nologin feedline
ENV PATH=/opt/feedline/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1


# This image runs the Compose stack's example trainer and set-up script, which need only the client.
FROM base AS examples
RUN --mount=type=bind,source=client,target=/client pip install /client pillow
COPY --chmod=755 docker/image/setup.sh examples/shapes.py examples/trainer.py /opt/examples/
# A new volume takes its owner from the folder that it is mounted on.
RUN install -d -o feedline -g feedline /data /secrets/feedline /secrets/grafana
WORKDIR /opt/examples
USER 10001:10001
ENTRYPOINT ["tini", "--"]
CMD ["python", "trainer.py"]


# The Compose stack's settings are copied and not mounted, since these images' users cannot read a private clone.
FROM docker.io/prom/prometheus:v3.5.0 AS prometheus
COPY --chmod=755 docker/prometheus /etc/prometheus/

FROM docker.io/grafana/grafana:12.2.0 AS grafana
COPY --chmod=755 docker/grafana /etc/grafana/


FROM base AS wheel
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libjpeg62-turbo-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY CMakeLists.txt LICENSE README.md pyproject.toml /source/
COPY client /source/client
COPY server /source/server
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM base AS server
ARG DEVICE=cpu
ARG EXTRAS=storage
# The dependencies are gigabytes, so they get a layer that outlasts changes to the code.
COPY --chmod=644 pyproject.toml docker/image/requirements.py /opt/feedline/
RUN python /opt/feedline/requirements.py /opt/feedline/pyproject.toml $EXTRAS ${DEVICE#cpu} >/tmp/requirements.txt \
    && pip install --requirement /tmp/requirements.txt \
    && rm /tmp/requirements.txt
# pip succeeds even if the native modules did not compile, so the import below makes the build fail in that case.
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    pip install --no-index /wheel/*.whl \
    && python -c "import feedline_server.kernels._native, feedline_server.storage._data" \
    && install -d -o feedline -g feedline /cache /data /secrets/feedline
COPY --chmod=644 docker/image/healthcheck.py /opt/feedline/

# On 0.0.0.0 the server starts only with --insecure, or with TLS and either a token file or a client authority.
ENV FEEDLINE_HOST=0.0.0.0 FEEDLINE_CACHE_DIR=/cache FEEDLINE_DEVICE=$DEVICE
# These variables make NVIDIA's driver visible. Some clusters mount it in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 50051 9051
# The first scan of a large data set is slow. The start period ends as soon as a check passes.
HEALTHCHECK --interval=5s --timeout=10s --retries=6 --start-period=1h CMD ["python", "/opt/feedline/healthcheck.py"]
# tini passes signals on, and reaps the workers of a process that has died.
ENTRYPOINT ["tini", "--", "feedline"]
CMD ["serve", "/data"]
