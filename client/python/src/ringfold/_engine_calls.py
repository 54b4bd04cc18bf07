"""One call of an engine: its arguments are taken, it is prepared, and it runs."""

import secrets
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from ringfold import _arrays, _merging, _options, _places, _session, _settings
from ringfold._errors import InvalidArgumentError, UnsupportedError
from ringfold._lse import Padding
from ringfold._plans import Kept
from ringfold._ranks import Sharding
from ringfold._replies import Gradients, Phases, Result
from ringfold._session import Session, Watch

A = TypeVar("A")


class _Call:
    settings: _settings.Settings

    def __init__(
        self, session: Session, watch: Watch, tensors: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        """The call runs where the first of `tensors` is."""
        self._session, self._watch = session, watch
        self.place = place = _places.of(next(iter(tensors.values())))
        self.arrays, self.small = {}, {}
        for name, x in tensors.items():
            if name not in _options.SMALL_TENSORS:
                self.arrays[name] = place.take(name, x)
                continue
            x = _arrays.to_numpy(name, x)
            self.small[name] = np.require(x, x.dtype.newbyteorder("="), ["C", "A"])
        if options.get("path") not in (None, "auto"):
            raise _options.invalid("path", options["path"], "auto, since an engine moves nothing")
        self._has_timeline = bool(options.get("timeline"))
        if self._has_timeline and place is not _places.HOST:
            raise UnsupportedError("an engine has no timeline on a GPU, since it does not wait")
        self._tensors = _session.bindings().Tensors()

    def _plan(self, key: Hashable, make: Callable[[], Any]) -> None:
        """Finds or makes the plan, and allocates what it needs."""
        place, small = self.place, self.small
        self._session.open(place, self._watch)
        contents = tuple([(name, x.dtype, x.shape, x.tobytes()) for name, x in small.items()])
        self._kept = kept = self._session.plans.find(
            (place.device, self.settings, contents, key),
            lambda: Kept(make(), sum(x.nbytes for x in small.values())),
        )
        self._results = {name: place.empty(shape, dtype) for name, shape, dtype in kept.results}
        self._workspace = place.empty((kept.workspace_bytes,), "uint8")

    def run(self) -> None:
        kept, before = self._kept, self._watch.seconds()
        timeline = self._session.run(
            kept, self._tensors, self._workspace, self.place, self._watch, self._has_timeline
        )
        compute = self._watch.seconds() - before
        phases = Phases(plan=before, queue=0.0, upload=0.0, compute=compute, download=0.0)
        self._summary = kept.summary(phases, timeline, self._session.world, self.settings.seed)

    def result(self, model: A) -> Result[A]:
        out, lse = self._results.values()
        result = Result(_arrays.like(model, out), _arrays.like(model, lse), self._summary)
        result.path = "engine"
        return result


class AttendCall(_Call):
    """Forward or backward."""

    def __init__(
        self, session: Session, watch: Watch, tensors: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        _options.check_names(options, _options.RankOptions)
        self.settings = _settings.read(options)
        super().__init__(session, watch, {**tensors, **_options.tensors(options)}, options)
        self.drawn_seed = None
        if self.settings.dropout > 0 and self.settings.seed is None:
            if "dout" in tensors:
                raise InvalidArgumentError(
                    "the backward call has dropout and no seed; expected the forward call's"
                )
            self.drawn_seed = secrets.randbits(53)
        self._padding: Padding | None = None

    def prepare(self, sharding: Sharding, drawn_seed: int | None) -> None:
        place, q, given_lse = self.place, self.arrays["q"], self.arrays.get("lse")
        if drawn_seed is not None:
            self.settings = self.settings._replace(seed=drawn_seed)
        if is_padded := self.settings.lse_layout == "padded" and q.ndim == 3:
            self.settings = self.settings._replace(lse_layout="bsh")
            tokens, heads = q.shape[1::-1] if self.settings.layout == "bhsd" else q.shape[:2]
            if given_lse is not None:
                self.arrays["lse"] = place.empty((tokens, heads), "float32")
        self._tensors.add(_places.exported(place, self.arrays), False)

        def make() -> Any:
            small = _places.exported(_places.HOST, self.small)
            native = self._session.native
            return native.plan(place.device, self.settings, self._tensors, small, *sharding)

        self._plan((self._tensors.key(), sharding), make)
        self._tensors.add(_places.exported(place, self._results), True)
        if is_padded:
            self._padding = Padding(self.small.get("cu_seqlens_q"), range(tokens))
            if given_lse is not None:
                self._padding.check(given_lse, heads)
                self.arrays["lse"][...] = self._padding.read(given_lse)

    def strategy(self) -> str:
        """Ranks with different kernels may choose different ones."""
        return f"{self._kept.plan.strategy}/{self._kept.plan.ulysses_degree}"

    def result(self, model: A) -> Result[A]:
        if self._padding is not None:
            rows = self._results["lse"]
            self._results["lse"] = self.place.empty(self._padding.shape(rows.shape[1]), "float32")
            self._padding.write(rows, self._results["lse"])
        return super().result(model)

    def gradients(self, model: A) -> Gradients[A]:
        arrays = [_arrays.like(model, self._results[name]) for name in ("dq", "dk", "dv")]
        gradients: Gradients[A] = Gradients(arrays)
        gradients._summary, gradients.path = self._summary, "engine"
        if (terms := self._results.get("sink_terms")) is not None:
            is_numpy = isinstance(terms, np.ndarray)  # Which adds the rows one by one.
            total = terms.sum(0, np.float64).astype(np.float32) if is_numpy else terms.sum(0)
            gradients.dsinks = _arrays.like(model, total)
        return gradients


class MergeCall(_Call):
    def __init__(
        self, session: Session, watch: Watch, tensors: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        self.settings = _settings.read(options, is_merge=True)
        super().__init__(session, watch, {"out.0": tensors["out.0"], **tensors}, options)

    def run(self) -> None:
        arrays, cuts = self.arrays | self.small, self.small.get("cu_seqlens_q")
        infos = tuple((name, x.shape, _arrays.data_type(x.dtype)) for name, x in arrays.items())
        native, device = self._session.native, self.place.device
        boundaries = b"" if cuts is None else cuts.tobytes()
        self._plan(infos, lambda: native.plan_merge(device, self.settings, infos, boundaries))
        workspace = _merging.Workspace(self._workspace, self._kept.plan, self.settings, cuts)
        workspace.load(self.arrays)
        super().run()
        workspace.store(*self._results.values())
