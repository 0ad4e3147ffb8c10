"""The callbacks of `roundel.keras`, with the one signature that differs in `horovod.keras`."""

from roundel.keras import callbacks as _callbacks
from roundel.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
    MetricAverageCallback,
)


class BestModelCheckpoint(_callbacks.BestModelCheckpoint):
    """Saves the whole model whenever `monitor` improves. Set its `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(monitor=monitor, verbose=verbose, mode=mode, save_freq=save_freq)
