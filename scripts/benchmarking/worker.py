"""Run one job in this process: `python -m benchmarking.worker`.

The working directory holds `request.json`, and receives `report.json`, `logits.npy` and the file `model`. Every job
gets a fresh process, so that none inherits another's warm caches or freed memory.
"""

import importlib.metadata
import json
import pkgutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from benchmarking.data import load_calibration_batches, load_evaluation_batches, load_model
from benchmarking.jobs import PEERS, SCHEMES, Job
from benchmarking.measures import predict, time_float_pass


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    job, images = Job(**request["job"]), Path(request["images"])
    torch.set_num_threads(request["threads"])
    torch.manual_seed(0)
    peer = PEERS.get(job.tool)
    run_tool = pkgutil.resolve_name(f"benchmarking.tools.{peer.module if peer else 'own'}:run_{job.tool}")
    batches = load_calibration_batches(images)
    result = run_tool(load_model(job.model), batches, job, Path.cwd())
    report = asdict(result.cost) | {
        "version": peer and importlib.metadata.version(peer.requirements.partition("==")[0]),
        "torch": torch.__version__,
        "export_seconds": result.export_cost and result.export_cost.cpu_seconds,
    }
    if request["evaluates"]:
        if result.file:
            result.file.rename("model")
        # Some peers modify the model that they are given, so this loads another.
        report["float_pass_seconds"] = time_float_pass(load_model(job.model), batches)
        evaluation_batches, _ = load_evaluation_batches(images, request["holdout"], SCHEMES[job.scheme].max_images)
        np.save("logits.npy", predict(result.model, evaluation_batches).numpy())
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
