# The image for kuberay.yaml. From the checkout:
#   docker build -f cluster/Dockerfile -t YOUR_REGISTRY/headrace .
FROM python:3.11-slim
# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY . /headrace
RUN cd /headrace && pip install --no-cache-dir -c constraints.txt ".[cluster,cuda]" s3fs gcsfs
