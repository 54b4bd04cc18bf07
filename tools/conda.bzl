"""Exposes the libraries of the conda environment at $RINGFOLD_PREFIX as `@conda//:NAME`."""

# Target name -> (pkg-config packages, further linker flags).
_LIBRARIES = {
    "absl": ([
        "absl_base",
        "absl_check",
        "absl_cord",
        "absl_flat_hash_map",
        "absl_log_initialize",
        "absl_log_sink_registry",
        "absl_random_random",
        "absl_statusor",
        "absl_str_format",
        "absl_strings",
        "absl_synchronization",
        "absl_time",
    ], []),
    "cli11": ([], []),
    "crypto": (["libcrypto"], []),
    "grpc": (["grpc++", "protobuf"], []),
    "grpc_reflection": ([], ["-Wl,--push-state,--no-as-needed,-lgrpc++_reflection,--pop-state"]),
    "gtest": (["gmock"], []),
    "gtest_main": (["gmock_main"], []),
    "highway": (["libhwy", "libhwy-contrib"], []),
    "httplib": ([], []),
    "json": ([], []),
    "opentelemetry": (["opentelemetry_exporter_otlp_grpc", "opentelemetry_resources", "opentelemetry_trace"], []),
    "prometheus": (["prometheus-cpp-core"], []),
    "protobuf": (["protobuf"], []),
    "spdlog": (["spdlog"], []),
    "ucx": ([], []),  # Loaded at run time.
}

_HEADER = """
package(default_visibility = ["//visibility:public"])

exports_files(["protoc", "grpc_cpp_plugin"])
"""

_LIBRARY = """
cc_library(name = "{name}", defines = {defines}, linkopts = {linkopts})
"""

def _pkg_config(ctx, prefix, option, packages):
    if not packages:
        return []
    result = ctx.execute(
        [prefix + "/bin/pkg-config", option] + packages,
        environment = {"PKG_CONFIG_LIBDIR": "{0}/lib/pkgconfig:{0}/share/pkgconfig".format(prefix)},
    )
    if result.return_code:
        fail(result.stderr)
    return [flag for flag in result.stdout.strip().split(" ") if flag]

def _conda_libraries(ctx):
    prefix = ctx.getenv("RINGFOLD_PREFIX")
    if not prefix:
        fail("RINGFOLD_PREFIX is not set: run Bazel as `./dev bazel ...`")
    for tool in ["protoc", "grpc_cpp_plugin"]:
        ctx.symlink("{}/bin/{}".format(prefix, tool), tool)

    # The environment's compiler already searches its headers, so only flags are needed.
    search = ["-L{}/lib".format(prefix), "-Wl,-rpath,{}/lib".format(prefix), "-Wl,--as-needed"]
    build = _HEADER
    for name, (packages, extra) in _LIBRARIES.items():
        cflags = _pkg_config(ctx, prefix, "--cflags-only-other", packages)
        build += _LIBRARY.format(
            name = name,
            defines = [flag[2:] for flag in cflags if flag.startswith("-D")],
            linkopts = search + _pkg_config(ctx, prefix, "--libs-only-l", packages) + extra + ["-pthread"],
        )
    ctx.file("BUILD.bazel", build)

conda_libraries = repository_rule(implementation = _conda_libraries)
