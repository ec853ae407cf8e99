site_name: parallel-core
theme:
  name: material
  font: false
nav:
  - index.md
  - gpus.md
  - cluster.md
  - Parallelism:
      - data-parallel.md
      - full-sharding.md
      - tensor-parallel.md
      - context-parallel.md
      - pipeline-parallel.md
      - expert-parallel.md
      - checks.md
      - planning.md
      - dry-run.md
  - Models:
      - models.md
      - generation.md
      - transformer.md
      - attention.md
      - latent-attention.md
      - delta-net.md
      - kernels.md
      - backends.md
  - Training:
      - data.md
      - packing.md
      - post-training.md
      - adapters.md
      - muon.md
      - distillation.md
      - metrics.md
      - checkpoints.md
      - checkpoint-format.md
      - weight-handoff.md
  - Your code:
      - own-modules.md
      - extending.md
      - existing-trainer.md
      - from-megatron-core.md
  - comparison.md
  - benchmarks.md
  - limits.md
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
