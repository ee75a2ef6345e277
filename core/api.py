"""The Python interface. Under `torchrun`, every rank makes the same calls."""

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.mesh import open_mesh
from stillhouse.core.build.pretrained import Model, Teacher
from stillhouse.core.build.samples import read_samples
from stillhouse.core.commands.compare import compare
from stillhouse.core.commands.eval import evaluate, evaluate_run
from stillhouse.core.commands.train import train
from stillhouse.core.config.loading import load_config
from stillhouse.core.data.sample import Rollout, Sample
from stillhouse.core.model.families.llama import read_llama
from stillhouse.core.model.spec import AttentionSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec, NormSpec
from stillhouse.core.model.weight_names import WeightNames
from stillhouse.core.utils.errors import UserError

__all__ = [
    "AttentionSpec",
    "Engine",
    "ExpertsSpec",
    "LayerSpec",
    "MLPSpec",
    "Model",
    "ModelSpec",
    "NormSpec",
    "Rollout",
    "Sample",
    "Teacher",
    "UserError",
    "WeightNames",
    "compare",
    "evaluate",
    "evaluate_run",
    "load_config",
    "open_mesh",
    "read_llama",
    "read_samples",
    "train",
]
