"""The Python entry points. Under `torchrun`, every rank calls them."""

from stillhouse.core.commands.eval import evaluate, evaluate_run
from stillhouse.core.commands.train import train
from stillhouse.core.config.loading import load_config
from stillhouse.core.utils.errors import UserError

__all__ = ["UserError", "evaluate", "evaluate_run", "load_config", "train"]
