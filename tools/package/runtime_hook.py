"""The runtime wheel's hatch_build.py. auditwheel narrows the platform afterwards."""

import platform
from typing import Any

from hatchling.builders.hooks.plugin.interface import (  # type: ignore[import-not-found]
    BuildHookInterface,
)


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(pure_python=False, tag=f"cp311-abi3-linux_{platform.machine()}")
