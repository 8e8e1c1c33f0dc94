# From the repository's root: micromamba create -f environment.yml && micromamba activate labkit
# For Transformer Engine, then run the commands in docs/gpus.md. conda-forge's build of it is too old.
name: labkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r requirements.txt
      - -e .
