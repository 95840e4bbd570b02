site_name: MeFA
site_description: Dataset fingerprinting and privacy audits
site_dir: build/site
use_directory_urls: false  # The site can then be read from disk, without a web server.
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Web fonts would be fetched from a third party.
  features: [content.code.copy, navigation.sections, navigation.tabs]

hooks:
  - scripts/repository_pages.py
  - scripts/grpc_reference.py

watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, client_sdk, protos]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client_sdk]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # Some docstrings describe several parameters in one entry.
              warn_missing_types: false
              warn_unknown_params: false
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # Keeps letters such as ε in anchors, as GitHub does.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

not_in_nav: /examples/

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Protect data:
          - how-to/data.md
          - how-to/regression.md
          - how-to/text.md
          - how-to/photos.md
          - how-to/language.md
          - how-to/versions.md
          - how-to/deliveries.md
      - Audit models:
          - how-to/audits.md
          - how-to/monitors.md
          - how-to/async.md
          - how-to/pipelines.md
          - how-to/tracing.md
          - how-to/evidence.md
          - how-to/privacy.md
      - Operate the service:
          - how-to/operations.md
          - how-to/deploy.md
          - how-to/backup.md
          - how-to/upgrade.md
  - Reference:
      - Interfaces:
          - reference/sdk.md
          - reference/cli.md
          - reference/api.md
          - reference/grpc.md
      - Suspects and models:
          - reference/suspects.md
          - reference/endpoints.md
          - reference/models.md
      - The server:
          - reference/store.md
          - reference/faults.md
          - reference/limits.md
          - reference/logs-and-metrics.md
          - reference/network-connections.md
      - reference/glossary.md
  - Explanation:
      - explanation/method.md
      - explanation/other-methods.md
      - explanation/architecture.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/audits.md
      - benchmarks/text-and-photos.md
      - benchmarks/thieves.md
      - benchmarks/privacy.md
      - benchmarks/other-methods.md
      - benchmarks/service.md
      - benchmarks/speed.md
  - Changelog: changelog.md
  - Contributing: contributing.md
