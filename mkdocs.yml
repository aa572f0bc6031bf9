# The manual as a site. `make site` builds it, and `.venv/bin/mkdocs serve` shows it on 127.0.0.1.
site_name: Burnish
site_description: Post-train language models with reinforcement learning from verifiable rewards.
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default fonts come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]

hooks:
  - docs/repository_links.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as a code host gives the Markdown files.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Home: index.md
  - Getting started:
      - getting-started/install.md
      - getting-started/quickstart.md
      - getting-started/recipes.md
      - getting-started/migrating.md
  - Guides:
      - Tasks and rewards:
          - guides/data.md
          - guides/rewards.md
          - guides/judge.md
          - guides/vision.md
      - Agents and environments:
          - guides/agents.md
          - guides/environments.md
          - guides/ecosystem.md
      - Training methods:
          - guides/lora.md
          - guides/offline.md
          - guides/curriculum.md
          - guides/custom-algorithm.md
          - guides/hooks.md
          - guides/policy.md
      - Hardware:
          - guides/one-gpu.md
          - guides/scaling.md
          - guides/large-models.md
          - guides/engines.md
          - guides/clusters.md
      - Results:
          - guides/troubleshooting.md
          - guides/report.md
          - guides/monitoring.md
          - guides/evaluation.md
          - guides/generation.md
          - guides/serving.md
  - Concepts:
      - concepts/grpo.md
      - concepts/runs.md
      - concepts/chat.md
      - concepts/sandbox.md
      - concepts/kernels.md
      - concepts/hybrid-models.md
      - concepts/backends.md
      - concepts/codecs.md
      - concepts/architecture.md
  - Reference:
      - reference/config.md
      - reference/api.md
      - reference/algorithms.md
      - reference/builtin-rewards.md
      - reference/dataset-formats.md
      - reference/metrics.md
      - reference/models.md
      - reference/network.md
      - reference/performance.md
      - reference/hardware.md
  - Project:
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md
