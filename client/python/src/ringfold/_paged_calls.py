"""One step of an engine on a paged cache: the caller's own, or that of contexts."""

from collections.abc import Mapping
from typing import Any

from ringfold import _arrays, _places
from ringfold._errors import InvalidArgumentError
from ringfold._session import Session, Watch
from ringfold._settings import Settings

# A context's type, KV heads, head sizes, whether it is latent and in 8 bits, and page_tokens.
Format = tuple[int, int, int, int, bool, bool, int]


class PagedCall:
    """Its tensors have the names of engine/runtime/cache_request.h."""

    def __init__(
        self, session: Session, watch: Watch, place: _places.Place, settings: Settings
    ) -> None:
        self._session, self._watch, self.place, self.settings = session, watch, place, settings
        self.arrays: dict[str, Any] = {}
        self.most_queries = self.most_appended = 0
        self.format: Format | None = None

    def terms(self) -> dict[str, str]:
        """What the ranks must agree on. Each may have its own number of pages."""
        terms = {
            "the call": "a step",
            "the device": "the CPU" if self.place.device < 0 else "a GPU",
        }
        terms |= {name: repr(value) for name, value in self.settings._asdict().items()}
        for name, x in self.arrays.items():
            shape = x.shape[1:] if name.endswith("_cache") else x.shape
            if name != "block_table":
                terms[name] = f"{_arrays.dtype_name(x.dtype)}{list(shape)}"
        return terms

    def prepare(self) -> None:
        session, place, arrays, q = self._session, self.place, self.arrays, self.arrays["q"]
        session.open(place, self._watch)
        if isinstance(place, _places.Gpu):
            session.follow(place)
        self._locate()
        *batch, tokens, heads, _ = q.shape
        dim = self.format[3] if self.format else arrays["v_cache"].shape[-1]
        dtype = self.settings.out_dtype or _arrays.dtype_name(q.dtype)
        self.out = arrays["out"] = place.empty((*batch, tokens, heads, dim), dtype)
        if self.settings.lse_layout == "bhs":
            self.lse = place.empty((*batch, heads, tokens), "float32")
            arrays["lse"] = self.lse.swapaxes(-1, -2)
        else:
            self.lse = arrays["lse"] = place.empty((*batch, tokens, heads), "float32")
        most = self.most_queries, self.most_appended
        exported = _places.exported(place, arrays)
        self.step = session.native.plan_step(
            place.device, self.settings, exported, *most, self.format
        )
        self._workspace = place.empty((self.step.workspace_bytes,), "uint8")

    def _locate(self) -> None:
        """Adds the arrays that say where the keys are, if the caller gave none."""

    def run(self) -> None:
        place, watch = self.place, self._watch
        self._session.native.run_step(
            self.step, place.export(self._workspace), place.stream, watch.compute
        )


class CallersCall(PagedCall):
    def take(self, tensors: Mapping[str, Any]) -> None:
        """The caches are used where they are. The other tensors are copied if they must be."""
        for name, x in tensors.items():
            self.arrays[name] = taken = self.place.take(name, x)
            if name.endswith("_cache") and x.numel() and _places.address(taken) != x.data_ptr():
                raise InvalidArgumentError(
                    f"{name} is on {x.device} with the strides {list(x.stride())}; expected q's "
                    "device, the CPU or an NVIDIA GPU, and a stride of 1 on the last axis"
                )
