site_name: tensorpost
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
nav:
  - Guide: index.md
  - Built-in types: types.md
  - Custom types: custom-types.md
  - Array backends: backends.md
  - Transfer: transfer.md
  - Loading into a model: loading.md
  - Deltas, compression and quantization: deltas.md
  - Files: files.md
  - Integrations:
      - torch.distributed: distributed.md
      - Queues and RPC: rpc.md
      - Celery and kombu: celery.md
      - Lightning: lightning.md
      - Flower: flower.md
      - NVFlare: nvflare.md
      - CUDA: cuda.md
  - Security: security.md
  - Performance: performance.md
  - Scale: scale.md
  - API: api.md
  - Format: format.md
  - Architecture: architecture.md
