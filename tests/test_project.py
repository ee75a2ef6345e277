"""Packaging, the import layering, and the README's first command."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from stillhouse.core.api import load_config, train
from stillhouse.core.config.fragments import BUNDLED
from tests.support.commands import finish, start
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import metric_rows

ROOT = Path(__file__).parents[1]


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_checkout_does_not_shadow_hugging_faces_kernels_package(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").write_text("owner = 'theirs'")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert run(sys.executable, "-c", "import kernels; print(kernels.owner)", cwd=ROOT, env=environment) == "theirs\n"


@pytest.mark.parametrize(
    ("sources", "fault"),
    [
        ({"kernels/a.py": "from stillhouse.core.utils import b"}, "comes after its own"),
        ({"core/data/a.py": "from stillhouse.core.teacher.b import c"}, "comes after its own"),
        ({"core/data/a.py": "from stillhouse.core import api"}, "comes after its own"),
        ({"core/stray/a.py": ""}, "in no folder"),
        (
            {"core/run/a.py": "import stillhouse.core.run.b", "core/run/b.py": "from stillhouse.core.run import a"},
            "each other",
        ),
        ({"core/run/a.py": "from kernels import losses"}, "its name under stillhouse"),
    ],
)
def test_the_layering_check_can_fail(tmp_path, sources, fault):
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (
        fault in subprocess.run([sys.executable, ROOT / ".ci/layers.py", tmp_path], capture_output=True).stderr.decode()
    )


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_quickstart(tmp_path, zoo, kind):
    """With tiny models in place of the real ones."""
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs"))
    shutil.rmtree(source / "build", ignore_errors=True)  # only the top one: core/build is source
    if kind == "wheel":  # built from the sdist, which checks that too
        finish(start("build", "--no-isolation", source))
        (package,) = source.glob("dist/*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Test"]):
            run(*git, *arguments)
        package = f"git+{source.as_uri()}"

    # The new environment borrows this one's libraries, but not the hook that finds the checkout.
    venv.create(tmp_path / "env")
    (libraries,) = (tmp_path / "env/lib").glob("*/site-packages")
    (libraries / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"
    run(tmp_path / "env/bin/python", "-m", "pip", "install", *options, package, cwd=tmp_path)
    shutil.rmtree(source)

    models = f"model.path={zoo()}", f"teacher.path={zoo(seed=1)}"
    output = run(tmp_path / "env/bin/stillhouse", "train", "quickstart", *models, "run.device=cpu", cwd=tmp_path)
    assert (
        "before" in output
        and f"{libraries}/stillhouse/configs" in (tmp_path / "runs/quickstart/config.yaml").read_text()
    )
    assert_export_gives_the_held_out_figure(tmp_path / "runs/quickstart", zoo(seed=1))


def assert_export_gives_the_held_out_figure(folder, teacher):
    """Through transformers alone."""
    tokenizer, rows = AutoTokenizer.from_pretrained(folder / "final"), []
    for row in map(json.loads, (BUNDLED / "data/sums-val.jsonl").read_text().splitlines()):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        prompt = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(messages)["input_ids"][:-1]  # the newline after the end of the turn
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    student, teacher = load_reference(folder / "final"), load_reference(teacher)
    before, after = metric_rows(folder, "val_loss")
    with torch.no_grad():
        loss = reference_loss(student, rows, teacher, min(64, student.config.vocab_size))
    assert after["val_loss"] == pytest.approx(loss.item(), rel=1e-4) and after["val_loss"] < before["val_loss"]


@pytest.mark.hub
def test_the_quickstart_with_the_real_models(tmp_path):
    config = load_config("quickstart", [f"run.dir={tmp_path}", "run.device=cpu"])
    train(config)
    assert_export_gives_the_held_out_figure(tmp_path, config.teacher.path)
