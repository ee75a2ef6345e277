"""The Python entry points. Under `torchrun`, every rank calls them."""

from stillhouse.core.config.loading import load_config
from stillhouse.core.setup.evaluating import evaluate, evaluate_run
from stillhouse.core.training.run import train
from stillhouse.core.utils.errors import UserError

__all__ = ["UserError", "evaluate", "evaluate_run", "load_config", "train"]
