"""Runs the examples of the README and docs/, and builds examples/ against an installed library.

They run in a folder where each model that they name is a tiny one, and on the CPU if there is no
GPU. A block after a line `<!-- not run: the reason -->` is left out, and so is Python that
places experts on a GPU that is not there.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import sprat
import tiny_models
from sprat.cli import make_parser
from sprat.tools import quantize_model
from support import DATA, DEVICES, ROOT, moe_inputs, randn, random_experts

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WORDS = [f"w{number}" for number in range(160)]
EXPERTS = "model.layers.0.mlp.experts"


def examples(page, language):
    found = re.findall(rf"(<!-- not run.*-->\n+)?```{language}\n((?s:.*?))```", page.read_text())
    can_be_hybrid = "cuda" in DEVICES or language == "sh"
    return [
        code
        for reason, code in found
        if not reason and (can_be_hybrid or "gpu_experts" not in code)
    ]


def commands(page):
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("sprat ")]


def pages_with(find):
    return pytest.mark.parametrize("page", [*filter(find, PAGES)], ids=lambda page: page.name)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 16}
    plain = {
        "org/model": tiny_models.build("llama", **sizes),
        "org/moe-model": tiny_models.build(
            "qwen3_moe", **sizes, num_experts=64, moe_intermediate_size=256
        ).bfloat16(),
    }
    for name, model in plain.items():
        model.save_pretrained(root / name)
        tiny_models.save_tokenizer(root / name, WORDS)
        quantize_model(root / name, root / f"{name}-AWQ", "int4-g32")
        quantize_model(root / name, root / f"{name}-FP8", "fp8")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
        shutil.copytree(root / "org/model", root / name)
    (root / "sample.txt").write_text(" ".join(WORDS))
    return root


@pytest.fixture
def beside_models(models, tmp_path, monkeypatch):
    for entry in models.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.chdir(tmp_path)


def given_names(page):
    """What a page's examples take for granted."""
    names = {"sprat": sprat, "torch": torch, "ids": tiny_models.TOKENS}
    names["x"] = randn(2, 96, device=DEVICES[-1])
    if page.stem == "kv-cache":
        names |= {"keys": randn(1, 2, 8, 32), "new_keys": randn(1, 2, 1, 32), "scale": 0.5}
    if page.stem == "layouts":
        for name in (
            "block_scales",
            "up",
            "gate",
            "down",
            "up_scales",
            "gate_scales",
            "down_scales",
        ):
            names[name] = torch.zeros(128, 16, dtype=torch.uint8)
    if page.stem in ("moe", "hybrid"):
        experts = random_experts(count=64, intermediate=32)
        names |= {f"{role}s": weights for role, weights in experts.items()}
        names |= dict(
            zip(("x", "ids", "weights"), moe_inputs(3, 64, device=DEVICES[-1]), strict=True)
        )
        names |= {"logits": randn(3, 64, device=DEVICES[-1]), "rank": 0, "prefix": EXPERTS}
        names["ckpt"] = sprat.Checkpoint("org/moe-model-AWQ")
    return names


@pages_with(lambda page: examples(page, "python"))
@pytest.mark.usefixtures("beside_models")
def test_python(page, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: None)  # A world of one.
    names = given_names(page)
    for code in examples(page, "python"):
        exec(compile(code.replace('"cuda"', f'"{DEVICES[-1]}"'), page, "exec"), names)


@pages_with(commands)
@pytest.mark.usefixtures("beside_models")
def test_commands(page, in_process):
    for arguments in commands(page):
        needs_gpu = any(word.startswith(("cuda", "--gpu")) for word in arguments)
        if arguments[0] in ("serve", "doctor") or (needs_gpu and "cuda" not in DEVICES):
            make_parser().parse_args(arguments)
            continue
        status, text, errors = in_process(*arguments)
        assert (status, bool(text)) == (0, True), f"{arguments}: {errors}"


CPP_GIVEN = """
[[maybe_unused]] constexpr int64_t tokens = 2, top_k = 2;
[[maybe_unused]] const sprat::Stream stream = nullptr;
alignas(sprat::kAlignment) std::byte pool[8][1 << 20];
[[maybe_unused]] void *x = pool[0], *y = pool[1], *logits = pool[2], *ids = pool[3];
[[maybe_unused]] void* weights = pool[4];
[[maybe_unused]] const std::span<std::byte> workspace = pool[5], memory = pool[6];
"""


def cpp_program():
    """Each example that is a run of statements, in a scope of its own."""
    blocks = [code for page in PAGES for code in examples(page, "cpp") if "#include" not in code]
    body = "".join(f"{{\n{code}}}\n" for code in blocks).replace("Device::cuda()", "Device::cpu()")
    headers = ("sprat/sprat.h", "sprat/limits.h", "iostream")
    includes = "".join(f"#include <{header}>\n" for header in headers)
    checkpoint = 'const sprat::Checkpoint checkpoint("org/moe-model-AWQ");'
    return f"{includes}{CPP_GIVEN}int main() {{\n{checkpoint}\n{body}}}\n"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.skipif("SPRAT_BUILD" not in os.environ, reason="SPRAT_BUILD names no CMake tree")
@pytest.mark.usefixtures("beside_models")
def test_cpp_against_the_installed_library():
    tree = ROOT / os.environ["SPRAT_BUILD"]
    run("cmake", "--install", tree, "--prefix", "staged", "--component", "cpp")
    prefix = Path("staged").rename("moved").absolute()  # No path may be built in.
    project = shutil.copytree(ROOT / "examples", Path("project"))
    (project / "engine.cpp").write_text(cpp_program())
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write("add_executable(engine engine.cpp)\n")
        lists.writelines(examples(ROOT / "docs/cpp.md", "cmake"))
    run("cmake", "-S", project, "-B", "built", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "built")
    assert "int4-g128-asym" in run("built/run_layer", DATA / "awq-gemm-g128")
    assert f"{EXPERTS}: 64 experts" in run("built/run_moe", "org/moe-model-AWQ")
    run("built/engine")


@pytest.mark.slow
def test_the_example_of_a_dialect_compiles(tmp_path):
    (code,) = [code for code in examples(ROOT / "docs/formats.md", "cpp") if "#include" in code]
    (tmp_path / "dialect.cpp").write_text(code)
    folders = [f"-I{ROOT / name}" for name in ("include", "src")]
    run("c++", "-std=c++20", "-fsyntax-only", *folders, tmp_path / "dialect.cpp")
