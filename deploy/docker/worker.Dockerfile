# A worker. From the repository's root:
#   docker build -f deploy/docker/worker.Dockerfile -t muster-worker-cpu .
#   docker build -f deploy/docker/worker.Dockerfile -t muster-worker-cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --create-home --home-dir /data muster
COPY constraints.txt /src/

FROM base AS cpu
# The usual build of torch brings gigabytes of CUDA libraries.
RUN pip install --constraint /src/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch

FROM base AS cuda
# Triton compiles its launchers with a C compiler. The driver and nvidia-smi come from the container runtime.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint /src/constraints.txt torch
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Where some Kubernetes nodes mount them instead.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
COPY . /src
RUN pip install --constraint /src/constraints.txt /src

USER 10001
WORKDIR /data
VOLUME /data
ENV HOME=/data MUSTER_STATE_DIR=/data/state MUSTER_LOG_FORMAT=json MUSTER_READY_FILE=/tmp/ready
HEALTHCHECK --start-period=10m CMD ["test", "-e", "/tmp/ready"]
CMD ["launch-worker"]
