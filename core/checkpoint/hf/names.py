"""Asks transformers what a stored tensor is, and so follows every naming that its own loader knows."""

import re
from functools import cached_property
from typing import Any

import torch

from stillhouse.core.model.families import causal_class, read_config

# Masks and frequencies that older transformers releases stored beside the weights. Every model makes its own.
BUFFER_NAMES = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.(inv_freq|position_ids|causal_mask)$")
IN_ONE_EXPERT = re.compile(r"\.experts\.\d+\..*")


class TransformersNames:
    """Knows the tensors of transformers' model for a `config.json`. It builds that, without weights, on first use."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    @cached_property
    def _model(self) -> Any:
        config = read_config(self._config)
        model_class = causal_class(config)
        if model_class is None:  # a user's family may have only a config class
            return torch.nn.Module()
        with torch.device("meta"):
            return model_class._from_config(config, attn_implementation="eager")

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return self._model.state_dict()

    @cached_property
    def _transforms(self) -> tuple[list[Any], list[Any]]:
        """The renamings, and the converters, which also fuse or transpose."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        transforms = get_model_conversion_mapping(self._model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        return renamings, [each for each in transforms if isinstance(each, WeightConverter)]

    def target(self, stored: str) -> str:
        """Returns the name of the model's tensor that a stored one is loaded into, or would be if there were one."""
        from transformers.core_model_loading import rename_source_key

        prefix = getattr(self._model, "base_model_prefix", None)
        renamed, _ = rename_source_key(stored, *self._transforms, prefix, self._tensors)
        return stored if stored in self._tensors and renamed not in self._tensors else renamed

    def identity(self, stored: str) -> tuple[str, str | None]:
        """Returns what all names of the same tensor share: its target, and its place there if that fuses experts."""
        place = IN_ONE_EXPERT.search(stored)
        return self.target(stored), place and place[0]

    def is_loaded(self, stored: str) -> bool:
        return self.target(stored) in self._tensors

    @cached_property
    def modules(self) -> dict[str, torch.nn.Module]:
        return dict(self._model.named_modules())

    def module_name(self, stored: str) -> str:
        """Returns the present name of a module, which an adapter may know by an earlier one."""
        from transformers.core_model_loading import rename_source_key

        renamings, _ = self._transforms
        renamed = rename_source_key(f"{stored}.weight", renamings, [])[0].removesuffix(".weight")
        in_body = f"{getattr(self._model, 'base_model_prefix', '')}.{renamed}"
        return next((name for name in (renamed, in_body, stored) if name in self.modules), renamed)

    def is_known_as_unused(self, stored: str) -> bool:
        """Returns whether the model declares that its checkpoints hold this tensor, and that it has no use for it."""
        patterns = getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return any(re.search(pattern, self.target(stored)) for pattern in patterns)
