"""Matches a checkpoint's layers of experts with a model's, before any weight is read."""

from typing import NamedTuple

from sprat.checkpoint import Checkpoint
from sprat.errors import Error
from sprat.experts import StoredExperts
from sprat.hosts.transformers.host_experts import HostExperts
from sprat.hosts.transformers.names import Names

#: What transformers may do to experts on their way in without changing which row is which.
_HARMLESS = frozenset({"MergeModulelist", "Concatenate", "Transpose"})


class ExpertLayer(NamedTuple):
    """An experts module that sprat replaces, and where the checkpoint has its weights."""

    host: HostExperts
    prefix: str

    @property
    def path(self) -> str:
        return self.host.path

    @property
    def size(self) -> int:
        return self.host.size


def match_experts(
    hosts: dict[str, HostExperts], checkpoint: Checkpoint, names: Names
) -> list[ExpertLayer]:
    """One for each host module. Stored layers that the model has no use for are left out."""
    prefixes: dict[str, str] = {}
    for prefix in checkpoint.expert_layers:
        path = names.target(f"{prefix}.down_proj").key.removesuffix(".down_proj")
        if path in hosts and prefixes.setdefault(path, prefix) != prefix:
            raise Error(f"{prefixes[path]} and {prefix} are both stored for the model's {path}")
    for path in hosts:
        if path not in prefixes:
            raise Error(
                f"{checkpoint.folder}: the experts of {path} are missing, or stored under names "
                "that sprat does not know"
            )
    return [ExpertLayer(host, prefixes[path]) for path, host in hosts.items()]


def check_experts(layer: ExpertLayer, stored: StoredExperts, names: Names) -> None:
    """Raises unless these are the experts that transformers would put in the module."""
    host, prefix = layer
    if len(stored["up"]) != host.count:
        raise Error(f"{prefix}: found {len(stored['up'])} experts, needed {host.count}")
    if (stored["gate"] is not None) != host.has_gate:
        raise Error(f"{prefix}: found {'no' if host.has_gate else 'a'} gate, unlike this model's")
    for weights, biases, shape, position in (
        (stored["gate"], stored["gate_bias"], host.shape, 0),
        (stored["up"], stored["up_bias"], host.shape, int(host.has_gate)),
        (stored["down"], stored["down_bias"], host.shape[::-1], 0),
    ):
        if weights is None:
            continue
        _check_conversion(f"{weights[0].name}.weight", position, names)
        for weight, bias in zip(weights, biases, strict=True):
            if weight.shape != shape:
                raise Error(
                    f"{weight.name}: found the shape {list(weight.shape)}, needed {list(shape)}"
                )
            if bias is None and host.has_bias:
                raise Error(f"{weight.name}.bias is missing")
            # Some producers store zeros for a layer without a bias.
            if bias is not None and not host.has_bias and bias.any():
                raise Error(f"{weight.name}.bias is stored, but this model's experts have no bias")
    for parameter in host.parameters:
        _check_conversion(f"{prefix}.{parameter}", 0, names)


def _check_conversion(name: str, position: int, names: Names) -> None:
    target = names.target(name)
    if target.is_converted and not (target.operations <= _HARMLESS and target.position == position):
        raise Error(f"{name}: this model rearranges its experts in a way that sprat does not know")
