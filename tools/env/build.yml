# Everything that `./dev build`, `./dev demo` and `./dev test` need.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - bazel=7.7.1
  - gxx=14.4.0
  - pkg-config=0.29.2
  - libgrpc=1.78.1
  - libprotobuf=6.33.5
  - libabseil=20260107.1
  - spdlog=1.17.0
  - prometheus-cpp=1.3.0
  - libopentelemetry-cpp=1.27.0
  - libhwy=1.4.0
  - ucx=1.22.0
  - cli11=2.7.2
  - cpp-httplib=0.43.2
  - nlohmann_json=3.12.0
  - gtest=1.18.0
  # The demo and the end-to-end tests.
  - python=3.12
  - numpy=2.5.4
  - ml_dtypes=0.5.4
  - safetensors=0.8.0
  - grpcio=1.78.1
  - protobuf=6.33.5
  - grpcurl=1.9.3
  - opentelemetry-proto=1.45.1
  - pytest=9.1.1
