"""Callbacks that change the learning rate."""

from collections.abc import Callable
from typing import Any

from roundel.core.basics import rank, size
from roundel.keras import _compat, _state


class LearningRateScheduleCallback(_compat.Callback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` from `start_epoch` to `end_epoch`.

    A number as `multiplier` stands for its power `epoch - start_epoch`. Without `staircase`, the
    rate is set before every batch, for a fractional epoch. `momentum_correction` rescales the
    momentum that was gathered at the old rate (Goyal et al., arXiv:1706.02677).
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required: pass the optimizer's learning rate.")
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 0
        self._usual_momentum: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        if _compat.has_own_schedule(self._optimizer):
            raise ValueError(
                f"{type(self).__name__} sets the learning rate, so give the optimizer a number "
                "as its learning rate, not a schedule."
            )
        self._steps = self.steps_per_epoch or _steps_in(self.params or {})
        if not self._steps and not self.staircase:
            raise ValueError(
                f"{type(self).__name__} can't tell how long an epoch is. Pass it steps_per_epoch."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / self._steps)
        elif batch == 0:
            self._set_rate(epoch)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._usual_momentum is not None:
            self._write(self._optimizer.momentum, self._usual_momentum)
            self._usual_momentum = None

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is not None:
            logs["lr"] = self._read(self._optimizer.learning_rate)

    @property
    def _optimizer(self) -> Any:
        optimizer = self.model.optimizer
        return _compat.inner_optimizer(optimizer) or optimizer

    def _set_rate(self, epoch: float) -> None:
        rate = self._optimizer.learning_rate
        old, new = self._read(rate), float(self.initial_lr * self.multiplier(epoch))
        self._write(rate, new)
        if self.momentum_correction and old and self._read(rate) != old:
            self._correct_momentum(new / old)

    def _correct_momentum(self, ratio: float) -> None:
        momentum = getattr(self._optimizer, "momentum", None)
        if _state.backend_of(self.model).is_variable(momentum):
            self._usual_momentum = self._read(momentum)
            self._write(momentum, self._usual_momentum * ratio)
        else:
            # A plain number is compiled into the step, so scale what it multiplies.
            for velocity in _compat.velocities(self._optimizer):
                velocity.assign(velocity * ratio)

    def _read(self, variable: Any) -> float:
        return float(_state.backend_of(self.model).read([variable])[0])

    def _write(self, variable: Any, value: float) -> None:
        _state.backend_of(self.model).write([variable], [value])


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate at each batch, from about `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counts the coming batch as done, so that the last one runs at the full rate.
            progress = min((epoch + 1 / self._steps) / warmup_epochs, 1)
            return (1 + progress * (size() - 1)) / size()

        super().__init__(
            initial_lr,
            multiplier,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.warmup_epochs = warmup_epochs
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch < self.warmup_epochs <= epoch + 1 and rank() == 0:
            rate = self._read(self._optimizer.learning_rate)
            print(f"\nEpoch {epoch + 1}: the learning rate warmup has finished, at {rate:g}.")


def _steps_in(params: dict[str, Any]) -> int:
    """The number of batches in an epoch, from what `fit` tells its callbacks, or 0."""
    if not params.get("steps") and params.get("samples") and params.get("batch_size"):
        return int(-(-params["samples"] // params["batch_size"]))
    return int(params.get("steps") or 0)
