site_name: tilefuse
site_description: Fused PyTorch kernels for self-supervised learning and ChainzRule networks
site_dir: build/site
use_directory_urls: false  # so that the site opens from disk
exclude_docs: /hooks.py
hooks: [docs/hooks.py]
watch: [README.md, python]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.betterem: {smart_enable: all}  # the asterisks of P*P*C are no emphasis
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            extensions: [docs/hooks.py:DoctestExamples]
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - install.md
  - Tutorials:
      - tutorials/swap-a-loss.md
      - tutorials/embeddings.md
      - tutorials/track.md
      - tutorials/fit-a-table.md
      - demo.md
  - Kernels:
      - ops.md
      - migrating.md
      - integrations.md
      - views.md
      - scaling.md
      - gpu.md
  - Self-supervised learning:
      - data.md
      - training.md
      - pretrained.md
      - throughput.md
      - methods.md
      - evaluation.md
      - transfer.md
      - tracking.md
  - ChainzRule:
      - chainzrule.md
      - tables.md
      - study.md
  - Measurements:
      - benchmarks.md
      - results.md
      - replication.md
  - Reference:
      - reference/index.md
      - reference/commands.md
      - reference/ops.md
      - reference/nn.md
      - reference/integrations.md
      - reference/views.md
      - reference/data.md
      - reference/encoders.md
      - reference/methods.md
      - reference/settings.md
      - reference/training.md
      - reference/evaluation.md
      - reference/tracking.md
      - reference/chainzrule.md
      - reference/tools.md
  - architecture.md
