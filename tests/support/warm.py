"""What the ranks' fork server does once, so that no rank has to."""

import os
from importlib import import_module

from transformers import CONFIG_MAPPING

from stillhouse.core.api import load_config
from stillhouse.core.model.families import FAMILIES

MODULES = (
    "torch._dynamo",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.modeling_auto",
    "transformers.modeling_rope_utils",
    "pytest",
    "hypothesis",
    "tests.support.runs",
)

for name in MODULES:
    import_module(name)
for model_type in FAMILIES:
    if model_type in CONFIG_MAPPING:
        CONFIG_MAPPING[model_type]  # imports it
load_config("quickstart")
os.fsync = lambda descriptor: None  # as in conftest.py
