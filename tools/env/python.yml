# The Python client's tests and the benchmarks. What a user would take from pip comes from pip,
# PyTorch's own wheel above all, since the benchmarks measure against it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - numpy=2.5.4
  - ml_dtypes=0.5.4
  - safetensors=0.8.0
  - matplotlib-base=3.11.2
  - pytest=9.1.1
  - pip:
      - torch==2.14.1
      - transformers==5.27.1
      - accelerate==1.16.0
      - diffusers==0.44.0
      - nanobind-backend==1.0.0
      - grpcio==1.86.0
      - grpcio-tools==1.86.0
      - protobuf==7.37.1
      - opentelemetry-api==1.46.2
      - hatchling==1.33.0
      - types-grpcio==1.85.0.20261028
      - types-protobuf==7.37.0.20261218
