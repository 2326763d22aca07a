# Decodes on an NVIDIA GPU. Needs the NVIDIA Container Toolkit.
#
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
x-gpu: &gpu
  build:
    args: {DEVICE: gpu}
  environment:
    FEEDLINE_DEVICE: gpu  # So that an image that was built for the CPU fails, and is not used unnoticed.
    FEEDLINE_GPU_MEMORY:
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu, compute, utility, video]}]

services:
  feedline: *gpu
  replica: *gpu
