# Gives the worker a GPU: docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up
services:
  worker:
    environment:
      ROLLTAP_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
