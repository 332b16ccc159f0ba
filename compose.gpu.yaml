# docker compose -f compose.yaml -f compose.gpu.yaml up
#
# Both roles share GPU 0 unless PREFILL_GPU and DECODE_GPU say otherwise. The fractions are for each
# worker, so those of the workers on one card must add up to less than 1. Decode is paced
# so that prefill gets most of the card; if it has a card to itself, set KVRELAY_TOKEN_GAP_MS=0.
services:
  prefill:
    environment:
      KVRELAY_DEVICE: cuda
      KVRELAY_GPU_MEMORY_FRACTION: ${PREFILL_GPU_FRACTION:-0.35}
    shm_size: 2gb # for NCCL
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${PREFILL_GPU:-0}"]
              capabilities: [gpu]

  decode:
    environment:
      KVRELAY_DEVICE: cuda
      KVRELAY_GPU_MEMORY_FRACTION: ${DECODE_GPU_FRACTION:-0.55}
      KVRELAY_TOKEN_GAP_MS: ${KVRELAY_TOKEN_GAP_MS:-44}
    shm_size: 2gb # for NCCL
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${DECODE_GPU:-0}"]
              capabilities: [gpu]
