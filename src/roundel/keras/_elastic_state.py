"""What a commit holds of a Keras model."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from roundel.core.basics import rank
from roundel.core.objects import broadcast_object
from roundel.elastic import ObjectState, _layout
from roundel.keras import _compat, _state


@dataclass(frozen=True)
class Progress:
    """How far `fit` has come under a `CheckpointCallback`."""

    epoch: int = 0
    has_begun: bool = False  # Whether the callbacks' `on_epoch_begin` has run.
    step: int = 0
    samples: int = 0  # Of an ElasticDataset, among all ranks.
    ended: int = 0  # The `epochs` of the last `fit` that has ended, be it early.


class KerasState(ObjectState):
    """Tracks a built model, its optimizer, and each other keyword as an attribute."""

    _progress = _saved_progress = Progress()

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("KerasState needs a built model. Give it an Input, or call build().")
        super().__init__(broadcast_object, rank, **kwargs)
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if _compat.is_optimizer(self.optimizer):
            # Otherwise the first snapshot would have no momentums to go back to.
            _compat.build(self.optimizer, model.trainable_variables)
        self._save_variables()

    def save(self) -> None:
        self._save_variables()
        self._saved_progress = self._progress
        super().save()

    def restore(self) -> None:
        _compat.sync_state(self.model)
        backend = _state.backend_of(self.model)
        backend.write(self._variables, self._values)
        # Keras 2 makes the sums of gradients in its first step, which may follow the snapshot.
        known = set(map(backend.key, self._variables))
        late = [v for v in _state.accumulated(self.optimizer) if backend.key(v) not in known]
        backend.write(late, list(map(np.zeros_like, backend.read(late))))
        self._progress = self._saved_progress
        super().restore()

    def sync(self) -> None:
        _state.broadcast_state(self.model, self.optimizer, root_rank=0)
        if accumulator := _state.accumulator_of(self.optimizer):
            accumulator.follow(root_rank=0)
        draws, self._progress = self._bcast_object((self._draws(), self._progress))
        self._go_on_from(draws)
        super().sync()
        self._saved_progress = self._progress
        self._save_variables()

    def _settle(self) -> None:
        _state.backend_of(self.model).settle()

    def _starting_layout(self) -> _layout.Layout:
        self._save_variables()
        names = [getattr(each, "path", None) or each.name for each in self._variables]
        variables = _layout.of_variables(names[: self._shared], self._values[: self._shared])
        return super()._starting_layout() | variables

    def _export(self) -> dict[str, Any]:
        own = {"variables": self._values[: self._shared], "draws": self._draws()}
        return {**super()._export(), **own, "fit": asdict(self._saved_progress)}

    def _import(self, saved: dict[str, Any]) -> None:
        _state.backend_of(self.model).write(self._variables[: self._shared], saved["variables"])
        self._go_on_from(saved["draws"])
        self._progress = Progress(**saved.get("fit", {}))
        super()._import(saved)

    def _draws(self) -> list[int]:
        return [int(seed[1]) for seed in _state.backend_of(self.model).read(self._seeds())]

    def _go_on_from(self, draws: list[int]) -> None:
        """Each rank keeps its own seeds, and goes on from the same numbers of draws."""
        backend, seeds = _state.backend_of(self.model), self._seeds()
        if len(seeds) == len(draws):
            values = backend.read(seeds)
            for value, count in zip(values, draws, strict=True):
                value[1] = count
            backend.write(seeds, values)

    def _seeds(self) -> list[Any]:
        """The pairs of a seed and a count that Keras 3's random layers keep."""
        variables = self.model.variables
        return [each for each in variables if getattr(each, "name", "") == "seed_generator_state"]

    def _save_variables(self) -> None:
        shared = _state.shared_variables(self.model, self.optimizer)
        self._shared = len(shared)
        self._variables = shared + _state.accumulated(self.optimizer) + self._seeds()
        self._values = _state.backend_of(self.model).read(self._variables)
