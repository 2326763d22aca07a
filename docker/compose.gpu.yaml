# Decodes on an NVIDIA GPU. Needs the NVIDIA Container Toolkit.
#
#   docker compose -f compose.yaml -f compose.gpu.yaml up --build
x-gpu: &gpu
  pull_policy: build  # The images' names are in no registry.
  build:
    args: {DEVICE: gpu}
  environment:
    FEEDLINE_DEVICE: gpu  # So that an image that was built for the CPU fails, and is not used unnoticed.
    FEEDLINE_GPU_MEMORY:
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu, compute, utility]}]

# Under Compose's own names for the images, a later `up` without this file would run them without a GPU.
services:
  feedline: {<<: *gpu, image: feedline-feedline-gpu}
  replica: {<<: *gpu, image: feedline-replica-gpu}
