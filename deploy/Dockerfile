# From the repository's root, with TARGET as services, vllm, sglang or worker:
#   docker build -f deploy/Dockerfile --target TARGET -t rolltap-TARGET .
ARG BASE=python:3.11-slim-trixie
ARG VLLM=vllm/vllm-openai:v0.36.0
ARG SGLANG=lmsysorg/sglang:v1.0.1

FROM ${BASE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source && cp /source/deploy/* /wheel

# The engines' images have their Python 3.12 on PATH, and GKE's driver folder in LD_LIBRARY_PATH. They start as root.
FROM ${VLLM} AS vllm
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /cache rolltap \
    && install -d -o rolltap -g rolltap /cache
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 /wheel/install_beside_engine.py /wheel/*.whl /wheel/pins.txt && python3 -c "import rolltap.worker.app"
ENV ROLLTAP_HOST=0.0.0.0 ROLLTAP_BACKEND=vllm PYTHONUNBUFFERED=1 VLLM_NO_USAGE_STATS=1
USER 10001:10001
EXPOSE 7410
ENTRYPOINT ["rolltap"]
CMD ["worker"]

FROM ${SGLANG} AS sglang
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /cache rolltap \
    && install -d -o rolltap -g rolltap /cache
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 /wheel/install_beside_engine.py /wheel/*.whl /wheel/pins.txt && python3 -c "import rolltap.worker.app"
ENV ROLLTAP_HOST=0.0.0.0 ROLLTAP_BACKEND=sglang PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 7410
ENTRYPOINT ["rolltap"]
CMD ["worker"]

FROM ${BASE} AS base
# A new Docker volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /cache rolltap \
    && install -d -o rolltap -g rolltap /cache /data
ENV ROLLTAP_HOST=0.0.0.0 ROLLTAP_DATA_DIR=/data PYTHONUNBUFFERED=1
ENTRYPOINT ["rolltap"]

# The torch backend. torch's wheel brings CUDA's libraries, and the container runtime brings the driver.
FROM base AS worker
# Triton, which torch calls on a GPU, compiles its launchers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /wheel/pins.txt "$(echo /wheel/*.whl)[worker,traces]"
# GKE mounts the driver under /usr/local/nvidia, and leaves the paths to the image.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
USER 10001:10001
EXPOSE 7410
CMD ["worker"]

# The router, the telemetry service and the UI, without torch.
FROM base AS services
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /wheel/pins.txt "$(echo /wheel/*.whl)[router,telemetry,ui,traces]"
USER 10001:10001
EXPOSE 7400 7401 7470 7480
CMD ["router"]
