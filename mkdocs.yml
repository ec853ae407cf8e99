site_name: parallel-core
theme:
  name: material
  font: false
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
