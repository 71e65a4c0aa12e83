site_name: Eightfold
site_dir: build/site
strict: true
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # A web font would tell its host who reads the manual.
  features: [content.code.copy, navigation.sections, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Start here: [index.md, getting-started.md, calibration-data.md]
  - My model is in: [pytorch.md, huggingface.md, keras.md, paddle.md]
  - I ship to: [targets.md, litert.md, microcontrollers.md, qnn.md]
  - Accuracy dropped: [accuracy.md, checking.md, debugging.md, qat.md]
  - It is not faster: [speed.md, benchmarks.md]
  - I come from: [migrating-nvidia.md, migrating-tflite.md, migrating-tensorflow.md]
  - Reference:
      - methods.md
      - configuration.md
      - api.md
      - reference.md
      - commands.md
      - supported.md
      - files.md
      - architecture.md
