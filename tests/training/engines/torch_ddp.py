"""One rank of torch DDP on gloo: a plain loop, then Keras's fit, whole and resumed."""

import sys
from contextlib import suppress

import keras
import torch
import torch.distributed as dist

import keras_bigdata as kbd
from tests.training.engines.keras_runs import fit_and_measure, linear, own_draws, sequence, stop_one_rank
from tests.training.engines.problem import BATCH_PER_RANK, EPOCHS, RATE, flat, problem, report

dist.init_process_group("gloo")
layer = torch.nn.Linear(3, 1)
for parameter in layer.parameters():
    torch.nn.init.zeros_(parameter)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), RATE)
batches = kbd.Loader(*problem(), batch_size=BATCH_PER_RANK).shard().to_torch()
for _ in range(EPOCHS):
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

*_, results = fit_and_measure(lambda sequence: sequence.shard())


def crash(batch, logs):
    if batch == 4:
        raise InterruptedError


for crashes in ([keras.callbacks.LambdaCallback(on_train_batch_begin=crash)], []):
    resumed, shard = linear(), sequence().shard()
    with suppress(InterruptedError):
        callbacks = [*crashes, kbd.callbacks.Checkpoint(sys.argv[1], shard, every=3)]
        history = resumed.fit(shard, epochs=EPOCHS, callbacks=callbacks, verbose=0).history
    dist.barrier()

results.update(stopped=stop_one_rank(sequence().shard(), sys.argv[1] + "-stopped", dist.get_rank()))
results.update(draws=own_draws(lambda data: data.shard(), sys.argv[1] + "-draws", dist.get_rank(), True))
results.update(resumed=flat(resumed.get_weights()), resumed_loss=history["loss"])
report(loop=flat(parameter.detach().numpy() for parameter in layer.parameters()), **results)
dist.barrier()
dist.destroy_process_group()
