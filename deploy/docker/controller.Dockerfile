# A controller, a gateway (run `launch-gateway`) and the admin's commands, without torch. From the repository's root:
#   docker build -f deploy/docker/controller.Dockerfile -t muster-controller .
FROM python:3.11-slim
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --create-home --home-dir /data muster

COPY constraints.txt deploy/docker/requirements-slim.txt /src/
RUN pip install --constraint /src/constraints.txt --requirement /src/requirements-slim.txt
COPY . /src
RUN pip install --no-deps /src

USER 10001
WORKDIR /data
VOLUME /data
ENV HOME=/data MUSTER_STATE_DIR=/data/state MUSTER_HOST=0.0.0.0 MUSTER_LOG_FORMAT=json
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/health'); assert c.getresponse().status == 200"]
CMD ["launch-controller"]
