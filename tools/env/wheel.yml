# What the engine's Python bindings are compiled with, and what makes wheels of them.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - nanobind==3.1.0
      - auditwheel==6.8.2
      - patchelf==0.19.3.0
      - hatchling==1.33.0
      - grpcio-tools==1.86.0
