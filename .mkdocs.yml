# Build the manual with: mkdocs build --strict --config-file .mkdocs.yml
site_name: gpcalc
site_description: A graph-parallel ASE calculator for machine-learned interatomic potentials
docs_dir: docs
site_dir: build/site
use_directory_urls: false # so that the built pages can be opened from the disk
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false # the default fonts would be fetched from the internet
  features:
    - content.code.copy
    - navigation.sections

nav:
  - Start here: index.md
  - Using gpcalc:
      - calculator.md
      - dynamics.md
      - batches.md
      - committees.md
      - students.md
      - fine-tuning.md
      - heat.md
      - lammps.md
      - ipi.md
      - switching.md
      - models.md
      - command-line.md
      - structure-files.md
      - gpus.md
      - clusters.md
      - failures.md
      - performance.md
      - limits.md
  - Writing models:
      - own-models.md
      - toolkit.md
  - Working on gpcalc:
      - architecture.md
      - one-block.md
      - adding-a-family.md
      - contributing.md
  - Reference:
      - glossary.md
      - api.md

# --strict turns each of these warnings into an error.
validation:
  nav:
    omitted_files: warn
    not_found: warn
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn

hooks:
  - docs/site_hooks.py

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
      dedent_subsections: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_named_value: false
              returns_multiple_items: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
