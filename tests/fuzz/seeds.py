"""Writes each fuzzer's first inputs, and a dictionary for all, from the sample checkpoints.

python tests/fuzz/seeds.py FOLDER
"""

import json
import re
import struct
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: In the order of `sprat::DType`.
TYPES = "F64 F32 F16 BF16 F8_E4M3 F8_E5M2 F8_E8M0 I64 I32 I16 I8 U64 U32 U16 U8 BOOL".split()  # noqa: SIM905
#: Settings that a reader looks at outside `quantization_config`.
MODEL_KEYS = re.compile("quantiz|text_config|model_type|_act|expert|swiglu|_heads")


def joined(files):
    return b"".join(f"\n@@ {name}\n".encode() + content for name, content in files.items())


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def config_files(folder):
    files = {path.name: json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))}
    files["config.json"] = {k: v for k, v in files["config.json"].items() if MODEL_KEYS.search(k)}
    return {name: compact(content) for name, content in files.items()}


def listing(path):
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + length])
    header.pop("__metadata__", None)
    lines = []
    for name, entry in header.items():
        begin, end = (8 + length + offset for offset in entry["data_offsets"])
        shape = ",".join(map(str, entry["shape"])) or "-"
        head = content[begin : min(end, begin + 16)].hex()
        short = name.replace("model.layers.", "")
        lines.append(f"{short} {TYPES.index(entry['dtype'])} {shape} {head}\n")
    return "".join(lines).encode()


def safetensors(names, with_data=True):
    header = {"__metadata__": {"format": "pt"}}
    for i, name in enumerate(names):
        header[name] = {"dtype": "BF16", "shape": [2, 2], "data_offsets": [8 * i, 8 * i + 8]}
    text = compact(header)
    return struct.pack("<Q", len(text)) + text + bytes(8 * len(names) * with_data)


def dictionary():
    """Every short string in the readers' source."""
    sources = [*(ROOT / "src/checkpoint").rglob("*.cpp"), ROOT / "src/core/names.cpp"]
    words = {w for path in sources for w in re.findall(r'"([\w.:+/-]{2,32})"', path.read_text())}
    words |= {"null", "NaN", "Infinity", "true", "false", "16777216", "9223372036854775807"}
    return "".join(f'"{word}"\n"\\"{word}\\":"\n' for word in sorted(words))


def main(out):
    index = compact({"weight_map": {"a": "one", "b": "one", "c": "two", "d": "head"}})
    seeds = {
        "safetensors/single": {"model.safetensors": safetensors("ab")},
        "safetensors/auto-gptq": {"gptq_model-4bit.safetensors": safetensors("a")},
        "safetensors/shards": {
            "model.safetensors.index.json": index,
            "one": safetensors("ab"),
            "two": safetensors("bc"),
            "head": safetensors("d", with_data=False),
        },
    }
    for folder in sorted((ROOT / "tests/data/checkpoints").iterdir()):
        configs = seeds[f"config/{folder.name}"] = config_files(folder)
        tensors = listing(folder / "model.safetensors")
        seeds[f"dialects/{folder.name}"] = configs | {"tensors": tensors}
    for name, files in seeds.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(joined(files))
    (out / "dictionary").write_text(dictionary())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
