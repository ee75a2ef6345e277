import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported. With a GPU, the kernels are tested there instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_PROGRESS_BARS="1")
torch.set_num_threads(1)
# If fla is installed, transformers runs DeltaNet through its GPU kernels, even for the references on the CPU.
sys.modules["fla"] = None
os.fsync = lambda descriptor: None  # no test cuts the power, and a tiny run would wait for the disk fifty times

UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, max_examples=60, database=None, **UNTIMED)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--hub", action="store_true", help="also run the tests that download real models")
    parser.addoption("--draws", metavar="SEEDS", help="the seeds of the drawn jobs, such as 0:300 or 17,40")


def pytest_generate_tests(metafunc):
    """In a module with `CI_SEEDS`, a test that takes a `seed` runs those, or else the seeds of `--draws`."""
    if "seed" in metafunc.fixturenames and hasattr(metafunc.module, "CI_SEEDS"):
        from tests.support.draws import parse_seeds

        metafunc.parametrize("seed", parse_seeds(metafunc.config.getoption("--draws") or metafunc.module.CI_SEEDS))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("hub") and not config.getoption("--hub"):
            item.add_marker(pytest.mark.skip(reason="downloads real models; pass --hub"))


def pytest_runtest_logstart():
    # Every run collects garbage several times, and each collection would walk all the libraries' objects.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


@pytest.fixture(scope="session", autouse=True)
def private_token_store(tmp_path_factory):
    """Models that were downloaded before stay in reach."""
    from huggingface_hub.constants import HF_HOME

    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.tiny import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def bench(tmp_path, zoo):
    from tests.support.runs import Workbench

    return Workbench(tmp_path, zoo)
