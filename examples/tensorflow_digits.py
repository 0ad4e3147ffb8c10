"""Trains a small network on scikit-learn's digits, with a distributed gradient tape.

roundel run -np 2 python examples/tensorflow_digits.py
"""

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import roundel
import roundel.tensorflow as hvd

EPOCHS = 12
BATCH_PER_RANK = 32

hvd.init()
hvd.use_device()
tf.keras.utils.set_random_seed(hvd.rank())

images, labels = load_digits(return_X_y=True)
train_images, test_images, train_labels, test_labels = train_test_split(
    images.astype("float32") / 16, labels, test_size=0.2, random_state=0
)
# Every rank gets equally many examples, and so takes equally many steps.
batches = (
    tf.data.Dataset.from_tensor_slices(roundel.shard(train_images, train_labels))
    .shuffle(len(train_labels))
    .batch(BATCH_PER_RANK)
)

model = tf.keras.Sequential(
    [tf.keras.Input([64]), tf.keras.layers.Dense(128, "relu"), tf.keras.layers.Dense(10)]
)
optimizer = tf.keras.optimizers.Adam(0.01)
cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
hvd.broadcast_variables(model.variables, root_rank=0)


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        loss = cross_entropy(labels, model(images, training=True))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return loss


for epoch in range(1, EPOCHS + 1):
    loss = hvd.allreduce(tf.reduce_mean([train_step(*batch) for batch in batches]), name="loss")
    if hvd.rank() == 0:
        print(f"epoch {epoch}: loss {loss:.3f}")

if hvd.rank() == 0:
    predictions = model(test_images).numpy().argmax(axis=1)
    print(f"test accuracy {(predictions == test_labels).mean():.2f}")
