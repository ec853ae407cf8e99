site_name: parallel-core
theme:
  name: material
  font: false
nav:
  - Start:
      - index.md
      - gpus.md
      - cluster.md
  - Choose a layout:
      - planning.md
      - dry-run.md
  - Parallelism:
      - data-parallel.md
      - full-sharding.md
      - tensor-parallel.md
      - context-parallel.md
      - pipeline-parallel.md
      - pipeline-schedules.md
      - expert-parallel.md
  - Use a model:
      - models.md
      - hugging-face.md
      - generation.md
      - onnx.md
  - Train:
      - data.md
      - packing.md
      - muon.md
      - stability.md
      - metrics.md
      - checks.md
  - Save and resume:
      - checkpoints.md
      - object-storage.md
      - checkpoint-format.md
  - Fine-tune:
      - post-training.md
      - adapters.md
      - distillation.md
      - weight-handoff.md
  - Save memory and time:
      - activation-memory.md
      - chunked-loss.md
      - compile.md
      - fp8.md
      - kernels.md
      - backends.md
  - Design a model:
      - transformer.md
      - attention.md
      - latent-attention.md
      - delta-net.md
      - multi-token-prediction.md
      - input-encoders.md
      - own-modules.md
      - extending.md
  - Keep your trainer:
      - existing-trainer.md
      - from-megatron-core.md
  - About:
      - limits.md
      - comparison.md
      - benchmarks.md
      - contributing.md
  - API reference:
      - api/base.md
      - api/tensor_parallel.md
      - api/context_parallel.md
      - api/pipeline_parallel.md
      - api/moe.md
      - api/data_parallel.md
      - api/dist_checkpointing.md
      - api/data.md
      - api/metrics.md
      - api/attention.md
      - api/transformer.md
      - api/lora.md
      - api/models.md
      - api/backends.md
      - api/comm.md
      - api/testing.md
      - api/kernels.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., kernels]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            separate_signature: true
markdown_extensions:
  - tables
  - pymdownx.superfences
