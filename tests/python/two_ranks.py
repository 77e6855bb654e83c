"""Runs a checkpoint's experts on two processes, and prints how far they are from one."""

import datetime
import json
import multiprocessing
import sys

import torch
import torch.distributed as dist

import sprat


def run_rank(rank, folder, prefix, store):
    timeout = datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    experts = sprat.Checkpoint(folder).experts(prefix) | {"activations": "wide"}
    for role in ("gate", "up", "down"):
        experts[role] = [sprat.quantize(w.dequantize(), "int4-g32") for w in experts[role]]
    half, width = len(experts["up"]) // 2, experts["up"][0].shape[0]
    cut = range(50) if rank == 0 else range(50, width)  # Through a group.

    errors = {}
    for device in {"cpu": None, sprat.default_device().type: None}:
        torch.manual_seed(0)
        whole = sprat.Moe(**experts, device=device)
        x = torch.randn(33, whole.hidden_features).to(device)
        ids, weights = sprat.route(torch.randn(33, whole.num_experts).to(device), top_k=2)
        expected = whole(x, ids, weights).cpu()
        local_ids = torch.where(ids // half == rank, ids % half, -1)
        for name, share, own_ids in (
            ("tensor", {"intermediate": cut}, ids),
            ("expert", {"experts": range(rank * half, (rank + 1) * half)}, local_ids),
        ):
            y = sprat.Moe(**experts, **share, device=device)(x, own_ids, weights).cpu()
            dist.all_reduce(y)
            errors[f"{name} on {device}"] = float((y - expected).norm() / expected.norm())
    dist.destroy_process_group()
    return errors


if __name__ == "__main__":
    # A fork spares a second import of torch. No thread or GPU has been used yet.
    other = multiprocessing.get_context("fork").Process(
        target=run_rank, args=(1, *sys.argv[1:]), daemon=True
    )
    other.start()
    print(json.dumps(run_rank(0, *sys.argv[1:])))
    other.join()
    sys.exit(other.exitcode)
