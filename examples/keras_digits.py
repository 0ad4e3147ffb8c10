"""Trains a small convolutional network on scikit-learn's handwritten digits.

roundel run -np 2 python examples/keras_digits.py
"""

import os
import time

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN announces itself, and 8x8 images gain nothing from it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import roundel
import roundel.keras as hvd

EPOCHS = 15
GLOBAL_BATCH_SIZE = 64


class Progress(keras.callbacks.Callback):
    """Prints one line per epoch, and times the epochs."""

    def on_train_begin(self, logs=None):
        self.ends = []

    def on_epoch_end(self, epoch, logs=None):
        self.ends.append(time.perf_counter())
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1:2}/{EPOCHS}  loss {logs['loss']:.4f}", flush=True)


def main():
    hvd.init()
    hvd.use_device()
    keras.utils.set_random_seed(hvd.rank())  # The broadcast makes the weights agree.

    digits = load_digits()
    images = (digits.images[..., np.newaxis] / 16).astype("float32")
    x_train, x_test, y_train, y_test = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    x_train, y_train = roundel.shard(x_train, y_train)
    x_test, y_test = roundel.shard(x_test, y_test, even=False)

    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(0.005)),
        loss="sparse_categorical_crossentropy",
    )
    progress = Progress()
    model.fit(
        x_train,
        y_train,
        batch_size=max(GLOBAL_BATCH_SIZE // hvd.size(), 1),
        epochs=EPOCHS,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.MetricAverageCallback(),
            progress,
        ],
        verbose=0,
    )

    hits = model.predict(x_test, verbose=0).argmax(axis=1) == y_test
    correct, total = map(int, hvd.allreduce([int(hits.sum()), len(hits)], op=hvd.Sum))
    if hvd.rank() == 0:
        # The first epoch, which compiles the model, is left out.
        examples = len(x_train) * hvd.size() * (EPOCHS - 1)
        seconds = progress.ends[-1] - progress.ends[0]
        print(f"{examples / seconds:.0f} examples per second on {hvd.size()} ranks")
        print(f"test accuracy {correct / total:.2f}")


if __name__ == "__main__":
    main()
