"""One rank of versus_horovod.py: many small sums in one TensorFlow graph."""

import tensorflow as tf
from stopwatch import Stopwatch

import horovod.tensorflow as hvd


def main() -> None:
    hvd.init()
    stopwatch = Stopwatch(hvd.rank(), hvd.size())
    variables = [tf.Variable(tf.ones(256)) for _ in range(100)]

    @tf.function
    def side_by_side() -> tf.Tensor:
        return tf.add_n([hvd.allreduce(variable, op=hvd.Sum) for variable in variables])

    @tf.function
    def chain() -> tf.Tensor:
        tensor = variables[0]
        for _ in range(20):
            tensor = hvd.allreduce(tensor, op=hvd.Sum)
        return tensor

    stopwatch.time("TensorFlow, 100 side by side", 200, side_by_side)
    stopwatch.time("TensorFlow, 20 in a chain", 100, chain)
    assert side_by_side()[0] == 100 * hvd.size() and chain()[0] == hvd.size() ** 20, "wrong sum"
    stopwatch.save()


if __name__ == "__main__":
    main()
