# Without a GPU: docker compose -f docker/compose.yaml -f docker/compose.cpu.yaml up
services:
  octavo:
    image: octavo:cpu
    build:
      target: cpu
      args:
        - TORCH_INDEX_URL
    deploy: !reset null
