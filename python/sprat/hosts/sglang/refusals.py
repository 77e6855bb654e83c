"""What SGLang can be asked for and sprat cannot honour."""

from collections.abc import Callable
from typing import Any

from sprat.activation import Activation
from sprat.errors import Error

_READS_MATRICES = "it needs the matrices in SGLang's own layout"
_MOVES_WEIGHTS = "it moves weights, and sprat's are packed in place"

#: For a server argument: the values that work besides None, and why no other does.
_ARGUMENTS: dict[str, tuple[tuple[Any, ...], str]] = {
    "load_format": (("auto", "safetensors"), "sprat reads the checkpoint's safetensors files"),
    "startup_weight_load_mode": (("serial",), "graphs can only capture packed weights"),
    "weight_cache_mode": (("off",), _MOVES_WEIGHTS),
    "cpu_offload_gb": ((0,), "set SPRAT_GPU_EXPERTS to keep experts on the CPU"),
    "offload_group_size": ((-1, 0), "set SPRAT_GPU_EXPERTS to keep experts on the CPU"),
    "enable_paged_experts": ((False,), "set SPRAT_GPU_EXPERTS to keep experts on the CPU"),
    "enable_lora": ((False,), "merge the adapter into the weights"),
    "lora_paths": (([], (), {}), "merge the adapter into the weights"),
    "moe_a2a_backend": (("none",), "sprat takes only the standard dispatch; --ep-size uses that"),
    "enable_eplb": ((False,), _MOVES_WEIGHTS),
    "elastic_ep_backend": (("none",), _MOVES_WEIGHTS),
    "dwdp_size": ((0, 1), _MOVES_WEIGHTS),
    "dense_dwdp_size": ((0, 1), _MOVES_WEIGHTS),
    "shared_experts_dwdp_size": ((0, 1), _MOVES_WEIGHTS),
    "enforce_shared_experts_fusion": ((False,), "shared experts stay linear layers"),
    "enable_waterfill": ((False,), "shared experts stay linear layers"),
    "enable_layernorm_sp": ((False,), _READS_MATRICES),
    "enable_cp_decode_attn_tp": ((False,), _READS_MATRICES),
    "enable_nvidia_megakernel": ((False,), _READS_MATRICES),
    "enable_deterministic_inference": ((False,), "sprat chooses its kernels by the batch's size"),
    "quantize_and_serve": ((False,), "set SPRAT_QUANTIZE to quantize at load"),
    "modelopt_quant": ((), "set SPRAT_QUANTIZE to quantize at load"),
}

RELOAD = "sprat's weights are packed and cannot be updated; start the server on the new checkpoint"


def check_arguments(value_of: Callable[[str], Any]) -> None:
    """`value_of` gives a server argument by its name."""
    arguments = dict(_ARGUMENTS)
    # SGLang also picks a runner by itself, which sprat's layers then do without.
    if value_of("_moe_runner_backend_explicitly_set"):
        arguments["moe_runner_backend"] = (("auto",), "sprat runs the experts")
    for name, (allowed, reason) in arguments.items():
        if (value := value_of(name)) is not None and value not in allowed:
            flag = f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
            raise Error(f"sprat cannot honour {flag}: {reason}")


def activation_of(layer: str, config: Any) -> Activation:
    """The function that SGLang's Triton runner computes for a `MoeRunnerConfig`."""
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    used: set[str] = set()
    if name == "situ":
        activation = Activation(name, beta=alpha, linear_beta=limit or 0)
        used = {"gemm1_alpha", "gemm1_clamp_limit"}
    elif name == "silu" and alpha is not None:
        activation = Activation("gpt_oss", limit or 0, alpha)
        used = {"gemm1_alpha", "gemm1_clamp_limit", *["gemm1_beta"] * (config.gemm1_beta == 1)}
    elif name == "silu":
        # Alone, gemm1_clamp_limit caps the gate after SiLU, where sprat caps it before.
        activation, used = Activation(name, config.swiglu_limit), {"swiglu_limit"}
    elif name in ("gelu", "gelu_tanh", "relu2"):
        activation = Activation(name)
    else:
        raise Error(f"{layer}: sprat has no activation {name!r} for experts")

    unused = {"gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"} - used
    refused = [field for field in sorted(unused) if getattr(config, field) is not None]
    refused += [f for f in ("no_combine", "no_combine_rows") if getattr(config, f)]
    refused += ["is_gated"] * (config.is_gated == (name == "relu2"))
    if refused:
        value = getattr(config, refused[0])
        raise Error(f"{layer}: sprat cannot honour {refused[0]}={value} for {name} experts")
    return activation
