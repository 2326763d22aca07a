# Makes the servers decode on an NVIDIA GPU. The host needs the NVIDIA Container Toolkit.
#
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
x-gpu: &gpu
  pull_policy: build  # No registry has images with these names.
  build:
    args: {DEVICE: gpu}
  environment:
    FEEDLINE_DEVICE: gpu  # This makes an image that was built for the CPU fail, instead of running unnoticed.
    FEEDLINE_GPU_MEMORY:
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu, compute, utility]}]

# The GPU images get names of their own, or a later `up` without this file would run them without a GPU.
services:
  feedline: {<<: *gpu, image: feedline-feedline-gpu}
  replica: {<<: *gpu, image: feedline-replica-gpu}
