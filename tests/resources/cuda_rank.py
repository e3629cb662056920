"""One of two ranks under NCCL. Takes the rendezvous URL and the rank, and prints the result's fingerprint."""

import sys

import torch
import torch.distributed as dist

from quantizer.resources.process_group import ProcessGroup
from tests.helpers import compute_fingerprint, quantize
from tests.nets import make_seeded
from tests.samples import make_fixed_images


def main():
    rank = int(sys.argv[2])
    device = torch.device("cuda", rank % torch.cuda.device_count())
    dist.init_process_group("nccl", sys.argv[1], world_size=2, rank=rank)
    sent = ProcessGroup(True, device).broadcast(torch.full((1,), rank + 5, device=device))
    assert sent.device == device and sent.item() == 5
    print(
        compute_fingerprint(
            quantize(make_seeded().to(device), [make_fixed_images(seed=rank).to(device)], distributed=True)
        )
    )


if __name__ == "__main__":
    main()
