"""The host's time for an eager call of `sprat.Linear` on a GPU, beside `torch.nn.Linear`."""

import argparse
import statistics
import time

import torch

import sprat

#: Fewer than the driver queues, so that the host never waits for the GPU.
CALLS = 200


def seconds_per_call(layer: torch.nn.Module, x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - start) / CALLS


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="int4-g128,fp8", help="a list")
    parser.add_argument("--tokens", default="1,64,512", help="a list")
    parser.add_argument("--size", type=int, default=4096, help="of the square weight")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    dense = torch.nn.Linear(options.size, options.size, False, "cuda", torch.bfloat16)

    print(f"{'scheme':<16}{'tokens':>7}{'sprat us':>10}{'torch us':>10}")
    for scheme in options.scheme.split(","):
        packed = sprat.Linear(sprat.quantize(dense.weight.cpu(), scheme), device="cuda")
        for tokens in map(int, options.tokens.split(",")):
            x = torch.randn(tokens, options.size, dtype=torch.bfloat16, device="cuda")
            rounds = [
                [seconds_per_call(layer, x) for layer in (packed, dense)]
                for _ in range(options.rounds)
            ]
            ours, theirs = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
            print(f"{scheme:<16}{tokens:>7}{ours:>10.1f}{theirs:>10.1f}")


if __name__ == "__main__":
    main()
