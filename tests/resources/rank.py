"""One of two ranks: `tests.resources.rank DIRECTORY RANK`. Prints each scenario's outcome as a line of JSON."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.pipeline.metric_search import MAX_TRIALS
from tests.helpers import measure_relative_error, quantize
from tests.nets import Branching, Residual, make_seeded
from tests.samples import make_fixed_images

SAMPLE_COUNT = 64
SHARDINGS = {  # the first rank's sample count, the model type, and the options
    "even": (SAMPLE_COUNT // 2, Residual, {}),
    "uneven": (61, Residual, {"weight_bits": 4, "finetune": "best"}),
    "first empty": (0, Residual, {"target": "dpu", "ranges": "entropy"}),
    "second empty": (SAMPLE_COUNT, Branching, {"max_error": 0.05}),
}


def run_scenarios(directory, rank):
    def get_shard(split_index=SAMPLE_COUNT // 2):
        return [
            batch for batch in make_fixed_images(SAMPLE_COUNT).tensor_split([split_index])[rank].split(8) if len(batch)
        ]

    def run_scenario(name, data, model_type=Residual, seed=0, **options):
        model = make_seeded(model_type, seed)
        try:
            quantized = quantize(model, data, distributed=True, **options)
        except (Exception, KeyboardInterrupt) as error:
            outcome = {"failure": f"{type(error).__name__}: {error}"}
            errors.append(error)  # as a debugger or a notebook would: the other rank must not wait for its release
        else:
            quantized.save(directory / name)  # concurrently, into one directory
            quantized.save(directory / f"{name}-{rank}")
            outcome = {
                "samples": quantized.report.samples,
                "error": measure_relative_error(quantized, model, make_fixed_images(seed=5)),
            }
        print(json.dumps([name, outcome]), flush=True)

    def inject_fault(fault):
        return mock.patch.object(QuantizedNetwork, "set_layer", fault if rank else QuantizedNetwork.set_layer)

    errors = []
    for name, (split_index, model_type, options) in SHARDINGS.items():
        run_scenario(name, get_shard(split_index), model_type, **options)
    run_scenario("other sizes", [make_fixed_images(8, 8 + 4 * rank)], finetune=None, max_size="1MB")
    run_scenario("checkpoint", get_shard(), checkpoint=directory / "layers")
    run_scenario("resumed", get_shard(), checkpoint=directory / "layers")
    values = iter([(1, 1), (1, 0.5), *[(0.75, 1)] * MAX_TRIALS])  # of each call, on each rank
    run_scenario("metric", get_shard(), weight_bits=4, metric=lambda _: next(values)[rank], max_drop=0.2)
    run_scenario("bad metric", get_shard(), metric=lambda _: None if rank else 1, max_drop=0.2)
    run_scenario("both empty", [])
    run_scenario("bad data", [*get_shard(), make_fixed_images(2) * (torch.nan if rank else 1)])
    run_scenario("other model", get_shard(), seed=rank)
    run_scenario("other options", get_shard(), weight_bits=8 - rank)
    with inject_fault(mock.Mock(side_effect=KeyboardInterrupt)):
        run_scenario("interrupted", get_shard())
    dist.barrier()  # the caller's own group is still synchronized
    with inject_fault(lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)):
        run_scenario("killed", get_shard())
    run_scenario("killed earlier", get_shard())


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", (directory / "rendezvous").as_uri(), world_size=2, rank=rank)
    run_scenarios(directory, rank)
