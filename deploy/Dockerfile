# From the repository's root: docker build -f deploy/Dockerfile -t compaction .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# "local" is the in-process engine, with torch. Leave it out where vLLM generates.
ARG EXTRAS=local,postgres
WORKDIR /source
COPY README.md constraints.txt pyproject.toml ./
COPY compaction compaction
RUN python -m venv /opt/compaction \
    && /opt/compaction/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/compaction /opt/compaction
RUN useradd --uid 10001 --user-group --create-home compaction \
    && install -d -o compaction -g compaction /data
# Off loopback, the service refuses to start without COMPACTION_TOKEN.
ENV PATH=/opt/compaction/bin:$PATH COMPACTION_HOST=0.0.0.0 HF_HUB_DISABLE_TELEMETRY=1
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# The default store is compaction.db in this folder.
WORKDIR /data
EXPOSE 50051
CMD ["compaction", "serve"]
