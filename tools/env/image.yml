# What `./dev image` needs.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - buildah=1.43
  - netavark
