"""When the plugin takes a model, and which options it refuses. SGLang is a stand-in here."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import sprat
from sglang_layers import InMemory  # It also installs the stand-in.
from sprat.hosts import sglang as plugin
from sprat.hosts.engine import hybrid
from sprat.hosts.engine.experts import ExpertsShare
from sprat.hosts.engine.options import Options
from sprat.hosts.sglang import refusals
from support import DATA, ROOT, random_experts, run_python

UNKNOWN_TO_SGLANG = ("w4afp8_attnfp8", DATA / "w4afp8-attnfp8-moe")


@pytest.fixture
def activate(monkeypatch):
    spy = mock.Mock(side_effect=plugin.check_version)
    monkeypatch.setattr(plugin, "activate", spy)
    return spy


def choose(asked, declared, folder=DATA, is_draft=False):
    def verify(config):
        config.quantization = config.quantization or declared
        if config.quantization != declared or declared not in (None, "fp8"):
            raise ValueError("SGLang's own message")

    config = SimpleNamespace(quantization=asked, model_path=str(folder), revision=None)
    config.is_draft_model, config.is_draft_quantization_explicit = is_draft, False
    config._parse_quant_hf_config = lambda: declared and {"quant_method": declared}
    plugin._choose(verify, config)
    return config.quantization


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((None, None), None),
        ((None, "fp8"), "fp8"),
        (("sprat", "fp8"), "sprat"),
        (("SPRAT", None), "sprat"),
        ((None, *UNKNOWN_TO_SGLANG), "sprat"),
        (("w4afp8_attnfp8", *UNKNOWN_TO_SGLANG), "sprat"),
        (("sprat", None, DATA, True), None),
        (("sprat", "fp8", DATA, True), "sprat"),
    ],
)
def test_takes_what_it_is_asked_for_and_what_sglang_lacks(activate, arguments, expected):
    assert choose(*arguments) == expected
    assert activate.called == (expected == "sprat")


@pytest.mark.parametrize(
    "arguments", [(None, "hqq"), ("fp8", *UNKNOWN_TO_SGLANG), ("typo", *UNKNOWN_TO_SGLANG)]
)
def test_other_failures_stay_sglangs(activate, arguments):
    with pytest.raises(ValueError, match="SGLang's own message"):
        choose(*arguments)


def test_the_hooks_of_every_model_take_another_releases_arguments():
    verify, config = mock.Mock(), SimpleNamespace(quantization="fp8")
    assert plugin._choose(verify, config, 1, config=2) is verify.return_value
    verify.assert_called_once_with(config, 1, config=2)
    assert plugin._notice_kt_flags(config, renamed=1, config=2) is None


@pytest.mark.parametrize("version", ["0.5.23", "1.1.0"])
def test_another_release_is_refused_only_when_sprat_is_needed(activate, monkeypatch, version):
    monkeypatch.setattr(sys.modules["sglang.version"], "__version__", version)
    assert choose(None, "fp8") == "fp8"
    for arguments in (("sprat", "fp8"), (None, *UNKNOWN_TO_SGLANG)):
        with pytest.raises(sprat.Error, match=f"found SGLang {version}, .* sglang>=1.0.1,<1.1"):
            choose(*arguments)


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ({"load_format": "dummy"}, "--load-format dummy:"),
        ({"enable_lora": True}, "--enable-lora:"),
        ({"moe_a2a_backend": "deepep"}, "--moe-a2a-backend deepep:"),
        ({"cpu_offload_gb": 4}, "--cpu-offload-gb 4: set SPRAT_GPU_EXPERTS"),
        ({"moe_runner_backend": "marlin", "_moe_runner_backend_explicitly_set": True}, "marlin:"),
    ],
)
def test_options_are_refused_by_their_flag(arguments, flag):
    refusals.check_arguments({"load_format": "auto", "moe_runner_backend": "marlin"}.get)
    with pytest.raises(sprat.Error, match=flag):
        refusals.check_arguments(arguments.get)


@pytest.mark.parametrize("name", ["SPRAT_ACTIVATIONS", "SPRAT_QUANTIZE", "SPRAT_GPU_EXPERTS"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "")
    assert Options.from_environment() == Options()
    monkeypatch.setenv(name, "plenty")
    with pytest.raises(sprat.Error, match=f"{name}: .*plenty"):
        Options.from_environment()


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(1, [0]), (9, None), ([1, 4, 6], [0, 2]), (7 * [False] + [True], [3]), ([0], [])],
)
def test_placement_counts_among_a_ranks_own_experts(wanted, expected):
    share = ExpertsShare("experts", (8, 256, 128), experts=range(4, 8))
    (placed,) = hybrid.place(wanted, [share], None, hybrid.Rank(torch.device("cuda")))
    assert placed.get("gpu_experts") == expected
    with pytest.raises(sprat.Error, match="SPRAT_GPU_EXPERTS puts experts on a GPU"):
        hybrid.place(wanted, [share], None, hybrid.Rank(torch.device("cpu")))


@pytest.mark.parametrize(
    ("wanted", "free", "expected"), [(None, 0.26, None), (None, 0.25, 0), ("auto", 0.32, 2)]
)
def test_only_a_model_that_is_too_large_spills_unasked(monkeypatch, wanted, free, expected):
    """An expert takes 1% of this GPU, and the host keeps 20% of it free."""

    def fit(sizes, device, reserved, *call):
        assert [(size.experts, size.largest.intermediate) for size in sizes] == [(4, (48, 96))]
        assert sizes[0].largest.weights[1].scheme == "fp8"
        return min(max(round(100 * free - reserved / 1e6), 0), 4)

    monkeypatch.setattr("sprat.placement.experts_that_fit", fit)
    gpu = SimpleNamespace(total_memory=1e8)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: gpu)
    stored = InMemory(random_experts(8, scheme=None)).experts("")
    for role in ("gate", "up", "down"):
        stored[role] = list(map(sprat.Weight.plain, stored[role]))
    share = ExpertsShare("experts", (8, 128, 96), range(4, 8), rank=1, ranks=2)
    rank = hybrid.Rank(torch.device("cuda"), free_share=0.2)
    (placed,) = hybrid.place(
        wanted, [share], lambda s: s.size(stored, Options(quantize="fp8")), rank
    )
    assert (len(placed["gpu_experts"]) if placed else None) == expected


@pytest.mark.parametrize(
    ("own", "launchers", "quota", "expected"),
    [(64, 64, 64, 7), (32, 64, 32, 7), (4, 64, 4, 3), (64, 64, 32, 3), (2, 2, 2, 1)],
)
def test_eight_ranks_divide_the_cores(monkeypatch, own, launchers, quota, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(launchers if pid else own))
    monkeypatch.setattr("sprat._core.available_threads", lambda: quota)
    assert hybrid.threads_of_rank(8) == expected


def test_the_plugin_imports_neither_torch_nor_the_extension():
    assert 'sprat = "sprat.hosts.sglang:register"' in (ROOT / "pyproject.toml").read_text()
    program = "import sys, sprat.hosts.sglang; print({'torch', 'sprat._core'} & set(sys.modules))"
    assert run_python("-c", program).stdout == "set()\n"
