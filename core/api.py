"""The Python entry points. Under `torchrun`, every rank calls them."""

from stillhouse.core.config.loading import load_config
from stillhouse.core.errors import UserError
from stillhouse.core.training.run import evaluate, train

__all__ = ["UserError", "evaluate", "load_config", "train"]
