"""Trains well for 6 batches. Then one rank changes a weight."""

from keras_support import RANK, compiled, dataset, fit_shard, hvd, keras


class Drift(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if batch == 5:
            bias = self.model.get_layer("head").bias
            bias.assign(bias.numpy() + RANK)
            print("The ranks still agreed.", flush=True)


model = keras.Sequential([keras.layers.Dense(2, name="head")])
compiled(model, hvd.DistributedOptimizer("sgd"))
broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
fit_shard(model, *dataset(7), callbacks=[broadcast, Drift()])
model.get_weights()
print("Training finished.")
