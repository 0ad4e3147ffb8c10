"""Making Keras optimizers distributed."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from roundel.core.compression import Compressor, NoneCompressor
from roundel.core.gradients import Grouping, check_passes, predivide_factors
from roundel.core.process_set import ProcessSet, global_process_set
from roundel.core.reduction import Average, Sum
from roundel.keras import _backends, _compat
from roundel.keras._exchange import Options
from roundel.keras._keras3 import Keras3Optimizer, Keras3Scaler
from roundel.keras._wrappers import Distributed, plain_class

Groups = int | Sequence[Sequence[Any]] | None


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """An optimizer like `optimizer` that reduces gradients over the ranks, once, before clipping.

    `optimizer` may be a name such as "adam". Its state, if it has any, carries over. With
    `backward_passes_per_step`, gradients are summed locally and the weights change on every k-th
    call. The devices are ignored: gradients stay where they are.
    """
    optimizer = _resolve(optimizer)
    options = _options(
        optimizer,
        name=name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        passes=backward_passes_per_step,
        average_passes=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    return _distribute(_duplicate(optimizer), options)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A `DistributedOptimizer` that leaves the weights of `local_layers` to each rank."""
    optimizer = _resolve(optimizer)
    layers = [] if local_layers is None else local_layers
    layers = list(layers) if isinstance(layers, list | tuple) else [layers]
    if not all(isinstance(layer, _compat.keras_of(optimizer).layers.Layer) for layer in layers):
        raise ValueError(f"local_layers must be a layer or a list of layers, not {local_layers!r}.")
    options = _options(
        optimizer,
        name=name,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        passes=backward_passes_per_step,
        average_passes=average_aggregated_gradients,
        groups=groups,
        process_set=process_set,
        local_layers=layers,
        scale_local_gradients=scale_local_gradients,
    )
    return _distribute(_duplicate(optimizer), options)


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Compressor = NoneCompressor,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model whose optimizer is distributed and has the saved state.

    `legacy_opts` is ignored, since the file says which kind of optimizer it holds.
    """
    objects = {cls.__name__: cls for cls in custom_optimizers or ()} | dict(custom_objects or {})
    model = _compat.keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is None:
        return model
    _compat.finish_loading_h5(model, filepath)
    optimizer = _resolve(model.optimizer)
    if not isinstance(optimizer, Distributed):  # `custom_objects` may have seen to it.
        _distribute(optimizer, _options(optimizer, compression=compression))
    # A file holds what "auto" came to where it was saved.
    if model.jit_compile and not _backends.default.can_compile():
        model.jit_compile = False
    return model


def _resolve(optimizer: Any) -> Any:
    if isinstance(optimizer, str | dict):
        optimizer = _compat.keras.optimizers.get(optimizer)
    if not _compat.is_optimizer(optimizer):
        raise ValueError(
            f'optimizer must be a Keras optimizer or a name such as "adam", not {optimizer!r}.'
        )
    return optimizer


def _options(
    optimizer: Any,
    *,
    compression: Compressor,
    name: str | None = None,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    passes: int = 1,
    average_passes: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Sequence[Any] = (),
    scale_local_gradients: bool = True,
) -> Options:
    if op not in (Average, Sum):
        raise ValueError(f"A Keras optimizer reduces with op=Average or op=Sum, not {op!r}.")
    check_passes(passes)
    prescale_factor, postscale_factor = predivide_factors(op, gradient_predivide_factor)
    backend = _backends.of(_compat.keras_of(optimizer))
    return Options(
        name=name or "DistributedOptimizer",
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        passes=passes,
        average_passes=average_passes,
        grouping=Grouping(groups, num_groups, backend.is_variable, backend.key),
        process_set=process_set,
        local_layers=local_layers,
        scale_local_gradients=scale_local_gradients,
    )


def _duplicate(optimizer: Any) -> Any:
    if inner := _compat.inner_optimizer(optimizer):
        return _compat.duplicate_scaler(optimizer, plain_class(optimizer), _duplicate(inner))
    return _compat.duplicate(optimizer, plain_class(optimizer))


def _distribute(optimizer: Any, options: Options) -> Any:
    mixins: tuple[type[Distributed], type[Distributed]] = Keras3Optimizer, Keras3Scaler
    if not _compat.is_keras3(_compat.keras_of(optimizer)):
        from roundel.keras import _keras2  # It imports TensorFlow.

        mixins = _keras2.Keras2Optimizer, _keras2.Keras2Scaler
    mixins[_compat.inner_optimizer(optimizer) is not None].take_over(optimizer, options)
    return optimizer
