"""An engine's merge, whose plan has its parts and its result in the workspace."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ringfold._lse import Padding
from ringfold._settings import Settings

if TYPE_CHECKING:
    from ringfold_runtime._engine import Plan


class Workspace:
    """There, each tensor is dense and has its tokens before its heads."""

    def __init__(self, memory: Any, plan: "Plan", settings: Settings, boundaries: Any) -> None:
        self._memory, self._plan = memory, plan
        self._settings, self._boundaries = settings, boundaries

    def _at(self, place: tuple[int, int], shape: tuple[int, ...], dtype: Any) -> Any:
        return self._memory[slice(*place)].view(dtype).reshape(shape)

    def _by_tokens(self, out: Any, lse: Any) -> tuple[Any, Any]:
        out = out.swapaxes(-2, -3) if self._settings.layout == "bhsd" else out
        if self._settings.lse_layout == "padded":
            return out, lse
        lse = lse.swapaxes(-1, -2) if self._settings.lse_layout == "bhs" else lse
        return out, lse[..., : out.shape[-3], :]

    def load(self, parts: Mapping[str, Any]) -> None:
        places, offsets = self._plan.inputs, self._settings.row_offsets
        for i in range(len(parts) // 2):
            out, lse = self._by_tokens(parts[f"out.{i}"], parts[f"lse.{i}"])
            if self._settings.lse_layout == "padded":
                first = offsets[i] if offsets else 0
                lse = Padding(self._boundaries, range(first, first + len(out))).read(lse)
            for port, x in (2 * i, out), (2 * i + 1, lse):
                if 0 not in x.shape:
                    self._at(places[port], x.shape, x.dtype)[...] = x

    def store(self, out: Any, lse: Any) -> None:
        out, lse = self._by_tokens(out, lse)
        if 0 in out.shape:
            return
        out[...] = self._at(self._plan.outputs[0], out.shape, out.dtype)
        rows = self._at(self._plan.outputs[1], out.shape[:-1], lse.dtype)
        if self._settings.lse_layout == "padded":
            Padding(self._boundaries, range(len(out))).write(rows, lse)
        else:
            lse[...] = rows
