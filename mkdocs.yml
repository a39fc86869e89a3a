site_name: jaxdiff
site_dir: build/manual
strict: true
use_directory_urls: false  # so that the built manual opens as files
exclude_docs: "*.py"

theme:
  name: readthedocs
  highlightjs: false  # which would be fetched from elsewhere

markdown_extensions:
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - data.md
      - editing.md
      - language_models.md
      - published.md
      - serving.md
      - page.md
      - speed.md
      - reports.md
      - scaling.md
      - export.md
      - extending.md
  - Concepts:
      - concepts.md
      - methods.md
  - Reference:
      - interface.md
      - python.md
      - configuration.md
      - features.md
      - results.md
      - benchmarks.md
