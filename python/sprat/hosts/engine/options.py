"""The options of `sprat.load`, for a host that has no flags for them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sprat.checkpoint import Checkpoint
from sprat.errors import Error
from sprat.placement import GpuExperts, checked
from sprat.weight import Weight

from sprat import _core  # isort: skip (the extension comes after torch)


class Options(NamedTuple):
    activations: str = "auto"
    quantize: str | None = None
    gpu_experts: GpuExperts | None = None

    @classmethod
    def from_environment(cls) -> Options:
        """A variable that is empty counts as not set."""
        with _variable("SPRAT_ACTIVATIONS") as activations:
            _core.check_activations(activations or "auto")
        with _variable("SPRAT_QUANTIZE") as quantize:
            if quantize:
                _core.code_of(quantize)
        with _variable("SPRAT_GPU_EXPERTS") as text:
            gpu_experts = None if text is None else checked(text)
        return cls(activations or "auto", quantize, gpu_experts)

    def check_not_rounded_twice(self, checkpoint: Checkpoint) -> None:
        if self.quantize is not None and checkpoint.dialect != "none":
            raise Error(
                f"{checkpoint.folder} is already quantized ({checkpoint.dialect}), and weights are "
                "never rounded twice; unset SPRAT_QUANTIZE"
            )

    def rounded(self, weight: Weight) -> Weight:
        if self.quantize is None:
            return weight
        return Weight(_core.quantize_plain(weight.native, self.quantize))


@contextmanager
def _variable(name: str) -> Iterator[str | None]:
    try:
        yield os.environ.get(name, "").strip() or None
    except Error as error:
        raise Error(f"{name}: {error}") from None
