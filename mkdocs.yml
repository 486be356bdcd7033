site_name: tensorpost
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false  # the sources are read, whether or not they are compiled
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Guide: index.md
  - From pickle: from-pickle.md
  - Send any value:
      - Built-in types: types.md
      - Your own types: custom-types.md
      - Whole models: presets.md
      - Your own arrays: backends.md
      - Large values: transfer.md
      - Views, with no copy: views.md
      - Queues, RPC and asyncio: rpc.md
  - Save and load:
      - A training run's checkpoints: checkpoints.md
      - Files and streams: files.md
      - Loading into a model: loading.md
      - Sharded models: shards.md
  - Keep machines in step:
      - The latest weights: versions.md
      - Deltas and compression: deltas.md
      - Federated rounds: federated.md
  - Use it in a framework:
      - torch.distributed: distributed.md
      - CUDA: cuda.md
      - vLLM: vllm.md
      - Lightning: lightning.md
      - Celery and kombu: celery.md
      - Flower: flower.md
      - NVFlare: nvflare.md
  - Look it up:
      - Security: security.md
      - Performance: performance.md
      - Scale: scale.md
      - API: api.md
      - Architecture: architecture.md
  - Formats:
      - Messages: format.md
      - Built-in types: format-types.md
      - Registered classes: format-classes.md
      - Checkpoints: format-checkpoints.md
      - A folder of ranks: format-ranks.md
      - Topics: format-topics.md
      - HTTP: format-http.md
