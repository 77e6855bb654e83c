"""Translates a checkpoint's tensor names to a model's, as transformers does."""

from typing import NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Target(NamedTuple):
    key: str  #: In the model's `state_dict`, unless the model has no use for the tensor.
    #: The steps by which transformers splits, joins or permutes the tensor on the way.
    operations: frozenset[str] = frozenset()
    position: int = 0  #: Among the tensors that it joins.

    @property
    def is_converted(self) -> bool:
        return bool(self.operations)


class Names:
    def __init__(self, skeleton: PreTrainedModel) -> None:
        transforms = get_model_conversion_mapping(skeleton)
        self._renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self._prefix = skeleton.base_model_prefix
        self.state = skeleton.state_dict()

    def target(self, stored: str) -> Target:
        key, pattern = rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self.state
        )
        if key not in self.state and stored in self.state:
            return Target(stored)
        if pattern is None:
            return Target(key)
        converter = next(entry for entry in self._converters if pattern in entry.source_patterns)
        operations = frozenset(type(operation).__name__ for operation in converter.operations)
        return Target(key, operations, converter.source_patterns.index(pattern))
