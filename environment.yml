# From the repository's root: micromamba create -f environment.yml && micromamba activate labkit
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
