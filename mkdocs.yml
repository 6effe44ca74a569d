site_name: jaxhmm
strict: true
theme:
  name: material
  font: false
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_overloads: false
            members_order: source
nav:
  - index.md
  - choosing.md
  - data.md
  - Markov-switching models:
      - exact.md
      - families.md
      - fitting.md
      - bayes.md
      - volatility.md
      - forecasts.md
  - Other engines:
      - kalman.md
      - kernel.md
      - particle.md
      - labelled.md
  - Tools:
      - tuning.md
      - experiments.md
      - figures.md
      - command-line.md
      - files.md
  - Moving over:
      - from-statsmodels.md
      - from-hmmlearn.md
      - from-dynamax.md
      - from-r-and-ssm.md
  - Performance:
      - speed.md
      - devices.md
  - Reference:
      - api.md
      - glossary.md
      - extending.md
      - architecture.md
