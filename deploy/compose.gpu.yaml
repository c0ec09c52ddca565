# Runs the worker on vLLM and WORKER_GPUS GPUs: docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  worker:
    build: { target: vllm }
    command: [worker, --backend=vllm, "--backend-option=tensor_parallel_size=${WORKER_GPUS:-1}"]
    environment:
      ROLLTAP_DEVICE: cuda
    # New weights are staged in /tmp, which must be on disk. vLLM compiles kernels, not all of them under HOME.
    tmpfs: !reset []
    read_only: false
    shm_size: 8g
    healthcheck: { start_period: 60m }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: "${WORKER_GPUS:-1}", capabilities: [gpu] }]
