# From the repository's root:
#   docker build -f deploy/Dockerfile --target services -t rolltap .
#   docker build -f deploy/Dockerfile --target worker -t rolltap-worker .
ARG BASE=python:3.11-slim-trixie

FROM ${BASE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source && cp /source/constraints.txt /wheel

FROM ${BASE} AS base
# A new Docker volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /cache rolltap \
    && install -d -o rolltap -g rolltap /cache /data
ENV ROLLTAP_HOST=0.0.0.0 ROLLTAP_DATA_DIR=/data PYTHONUNBUFFERED=1
ENTRYPOINT ["rolltap"]

# torch's wheel brings CUDA's libraries, and the container runtime brings the driver.
FROM base AS worker
# Triton, which torch calls on a GPU, compiles its launchers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /wheel/constraints.txt "$(echo /wheel/*.whl)[worker,traces]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 7410
CMD ["worker"]

# The router and the telemetry service, without torch.
FROM base AS services
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[router,telemetry,traces]"
USER 10001:10001
EXPOSE 7400 7401 7480
CMD ["router"]
