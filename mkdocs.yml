site_name: texpr
site_description: A tensor-expression compiler in Python
strict: true
use_directory_urls: false  # so that site/index.html also works without a web server
hooks: [docs/hooks.py]
exclude_docs: |
  /hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # Pygments highlights the code, so the site loads nothing from a CDN
extra_css: [docs/site.css, pygments.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the same anchors as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__(call|getitem)__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# Paths are relative to the repository root. docs/hooks.py expands each pattern to the pages that match it.
nav:
  - Overview: README.md
  - docs/tutorials.md
  - Manual:
      - docs/language.md
      - docs/operators.md
      - docs/kernels.md
      - docs/jit.md
      - docs/schedules.md
      - docs/primitives.md
      - docs/pictures.md
      - docs/tuning.md
      - docs/onnx.md
      - docs/migrating.md
      - docs/limits.md
      - docs/performance.md
  - Accelerators:
      - docs/davinci.md
      - docs/emulator.md
      - docs/pim.md
  - API reference:
      - docs/api/index.md
      - docs/api/texpr.md
      - docs/api/ops.md
      - docs/api/schedules.md
      - docs/api/kernels.md
      - docs/api/tuning.md
      - docs/api/onnx.md
  - Development:
      - docs/architecture.md
      - docs/extending/*.md
      - CONTRIBUTING*.md
      - CHANGELOG.md
