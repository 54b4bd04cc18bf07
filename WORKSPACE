workspace(name = "ringfold")

load("//tools:conda.bzl", "conda_libraries")
load("//tools:cuda.bzl", "cuda_toolkit")
load("//tools:nanobind.bzl", "nanobind")

conda_libraries(name = "conda")

cuda_toolkit(name = "cuda")

nanobind(name = "nanobind")

# Bazel's built-in repositories load these three rule sets and would download them.
# The stand-ins keep the build offline.
local_repository(
    name = "rules_cc",
    path = "tools/stubs/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "tools/stubs/rules_python",
)

local_repository(
    name = "bazel_skylib",
    path = "tools/stubs/bazel_skylib",
)
