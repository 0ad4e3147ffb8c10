"""What the distributed optimizers of all versions of Keras have in common."""

from typing import TYPE_CHECKING, Any, ClassVar

from roundel.keras import _backends, _compat
from roundel.keras._accumulation import Accumulator
from roundel.keras._exchange import Exchange, Options

if TYPE_CHECKING:
    _Optimizer = Any
else:
    _Optimizer = object


class CallableList(list[Any]):
    """`variables` is a method in some versions of Keras, and a list in others."""

    def __call__(self) -> list[Any]:
        return self


class Distributed(_Optimizer):  # type: ignore[misc]
    """Mixed into a subclass of the user's optimizer. `from_config` gets the options from it."""

    _options: ClassVar[Options]
    _plain_class: ClassVar[type]
    _exchange: Exchange

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._attach()

    @classmethod
    def take_over(cls, optimizer: Any, options: Options) -> None:
        """Makes `optimizer` itself distributed, with the state that it has."""
        base, package = plain_class(optimizer), _compat.keras_of(optimizer)
        subclass = _compat.same_named_subclass(
            cls,
            base,
            package,
            _options=options,
            _plain_class=base,
            **_backends.of(package).entry_points(cls),
        )
        object.__setattr__(optimizer, "__class__", subclass)
        optimizer._attach()

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable's gradient out of the reduction. Call it before the first step."""
        self._exchange.register_local(var)

    @property
    def variables(self) -> list[Any]:
        variables = super().variables
        return CallableList(variables() if callable(variables) else variables)

    @property
    def _agg_helper(self) -> Accumulator | None:
        return self._exchange.accumulator

    def _attach(self) -> None:
        self._exchange = Exchange(_backends.of(_compat.keras_of(self)), self._options)


class DistributedScaler(Distributed):
    """A LossScaleOptimizer. Its inner optimizer does the reducing."""

    _inner_mixin: ClassVar[type[Distributed]]

    def _attach(self) -> None:
        if not isinstance(self.inner_optimizer, Distributed):  # After `from_config`.
            self._inner_mixin.take_over(self.inner_optimizer, self._options)
        self._exchange = self.inner_optimizer._exchange


def plain_class(optimizer: Any) -> type:
    return optimizer._plain_class if isinstance(optimizer, Distributed) else type(optimizer)
