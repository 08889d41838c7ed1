# From the repository's root: docker build -f deploy/kuberay/Dockerfile -t compaction-ray .
FROM rayproject/ray:2.61.0-py311
COPY --chown=ray README.md pyproject.toml /tmp/source/
COPY --chown=ray compaction /tmp/source/compaction
RUN pip install --no-cache-dir "/tmp/source[ray]"
COPY --chown=ray examples/ray_rollouts.py /home/ray/
