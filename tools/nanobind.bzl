"""Exposes the headers of nanobind and Python, from the environment at $RINGFOLD_WHEEL_PREFIX."""

# In nanobind's split mode its compiled part is the package nanobind-backend, so one module serves
# every Python from 3.11 on.
_BUILD = """
cc_library(
    name = "nanobind",
    hdrs = glob(["nanobind/**", "python/**"]),
    defines = [
        "NB_BACKEND_MODULE=nanobind_backend",
        "NB_BACKEND_PYPI=nanobind-backend",
        "Py_LIMITED_API=0x030B0000",
    ],
    includes = ["nanobind", "python"],
    visibility = ["//visibility:public"],
)
"""

def _nanobind(ctx):
    prefix = ctx.getenv("RINGFOLD_WHEEL_PREFIX")
    ctx.symlink(prefix + "/lib/python3.12/site-packages/nanobind/include", "nanobind")
    ctx.symlink(prefix + "/include/python3.12", "python")
    ctx.file("BUILD.bazel", _BUILD)

nanobind = repository_rule(implementation = _nanobind)
