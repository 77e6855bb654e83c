"""How fast `sprat quantize` reads a model, and its peak memory, at two sizes of model."""

import argparse
import json
import os
import shutil
import struct
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SCHEMES = "int4-g128,int3-g64,int8-g32,w8a8,w4afp8,fp8,fp8-g128,fp8-block,nvfp4,mxfp4"
#: A block of Llama-3-8B, which has 436 MB.
BLOCK = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
}
CHUNK_BYTES = 1 << 20


def write_model(folder: Path, blocks: int) -> int:
    """Random bf16 values of either sign, from 2^-9 to 2^-5. Returns their bytes."""
    header, end = {}, 0
    for block in range(blocks):
        for name, (rows, columns) in BLOCK.items():
            offsets = [end, end := end + 2 * rows * columns]
            entry = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": offsets}
            header[f"model.layers.{block}.{name}.weight"] = entry
    chunk = bytearray(os.urandom(CHUNK_BYTES))
    chunk[1::2] = chunk[1::2].translate(bytes(b & 0x80 | 0x3B + b % 2 for b in range(256)))
    folder.mkdir()
    (folder / "config.json").write_text('{"hidden_size": 4096}')
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(chunk for _ in range(end // CHUNK_BYTES))
        os.fsync(file)
    return end


def measure(model: Path, out: Path, scheme: str) -> tuple[float, float]:
    """The whole command's seconds, until its files are on disk, and its peak resident MB."""
    command = [sys.executable, "-m", "sprat", "quantize", str(model), str(out), "--scheme", scheme]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    start = time.perf_counter()
    _, status, usage = os.wait4(
        os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0
    )
    seconds = time.perf_counter() - start
    if status != 0:
        sys.exit(f"{scheme} failed")
    shutil.rmtree(out)
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", default=SCHEMES, help="separated by commas")
    parser.add_argument("--blocks", type=int, nargs="+", default=[2, 8], help="of each model")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    options = parser.parse_args()
    print("scheme      input MB   MB/s  peak MB")
    for blocks in options.blocks:
        with TemporaryDirectory(dir=options.folder) as scratch:
            model, out = Path(scratch, "model"), Path(scratch, "out")
            megabytes = write_model(model, blocks) / 1e6
            for scheme in options.schemes.split(","):
                seconds, peak = measure(model, out, scheme)
                print(
                    f"{scheme:11} {megabytes:8.0f} {megabytes / seconds:6.0f} {peak:8.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
