"""One worker of MultiWorkerMirroredStrategy: tf_keras's fit, on shards and on the whole dataset."""

import tensorflow as tf
import tf_keras

import keras_bigdata as kbd
from tests.training.engines.problem import BATCH_PER_RANK, EPOCHS, RATE, flat, problem, report

strategy = tf.distribute.MultiWorkerMirroredStrategy()


def fitted(data, **options):
    with strategy.scope():
        model = tf_keras.Sequential(
            [tf_keras.Input((3,)), tf_keras.layers.Dense(1, kernel_initializer="zeros")]
        )
        model.compile(tf_keras.optimizers.SGD(RATE), "mse")
    model.fit(data, epochs=EPOCHS, verbose=0, **options)
    return flat(model.get_weights())


shard = kbd.Loader(*problem(), batch_size=BATCH_PER_RANK).shard()
dataset = strategy.distribute_datasets_from_function(lambda _: shard.to_tf().repeat())
report(
    shards=fitted(dataset, steps_per_epoch=len(shard)),
    whole=fitted(kbd.Loader(*problem(), batch_size=2 * BATCH_PER_RANK).to_tf()),
)
