"""Takes distillation steps in bf16 at published widths, and holds every gradient to transformers' own error in bf16.

Both are measured against transformers in fp32. The models have random weights, and only a few layers.
"""

import argparse
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' reference formulas

from stillhouse.core.api import Engine
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.utils.device import release_memory
from stillhouse.core.utils.logging import only_warnings
from stillhouse.tools.benchmarks.jobs import benchmark_stage, start_stage
from stillhouse.tools.benchmarks.models import load_peer, transformers_model
from tests.support.oracle import token_losses
from tests.support.tiny import VOCAB, Zoo, write_rows


class Case(NamedTuple):
    student: str  # a named size
    changes: dict[str, int]  # to its config. It keeps each kind of layer that it has
    top_k: int  # 0 for the exact loss
    teacher: str = "qwen3-0.6b"


# A case holds its model about eight times over, so most have fewer rows of vocabulary and fewer experts.
CASES = {
    "dense": Case("qwen3-1.7b", {"depth": 2}, top_k=64),
    "exact": Case("qwen3-1.7b", {"depth": 2}, top_k=0),
    "experts": Case("qwen3-30b-a3b", {"depth": 2, "vocab": 32_000, "num_experts": 32}, top_k=64),
    "hybrid": Case("qwen3.5-2b", {"depth": 4, "vocab": 32_000}, top_k=64),
    "gemma": Case("gemma-2-2b", {"depth": 2, "vocab": 32_000}, top_k=0),
    "gpt-oss": Case("gpt-oss-20b", {"depth": 2, "vocab": 32_000, "num_local_experts": 8}, top_k=64),
}
CE_WEIGHT = 0.1
STEPS = 2
BATCH_SIZE = 3
FACTOR = 3.0  # how many times transformers' error ours may be
LOSS_TOLERANCE = 2**-8  # relative: one rounding to bf16
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def our_gradients(engine: Engine, config: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the last step's gradients, under the names and in the shapes of transformers' parameters."""
    whole = {name: engine.gradient(name).to(engine.mesh.device) for name in engine.trainable_names}
    return dict(transformers_model(config, whole, torch.float32).named_parameters())


def their_step(student: Any, teacher: Any, rows: list[list[int]], top_k: int) -> tuple[float, dict[str, Tensor]]:
    """transformers' loss and gradients, one sample at a time."""
    targets = sum(len(row) - 1 for row in rows)
    total = 0.0
    gradients = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in student.named_parameters()}
    for row in rows:
        ids = torch.tensor([row], device=student.device)
        with torch.no_grad():
            teacher_logits = teacher(ids, use_cache=False).logits[0, :-1]
        logits = student(ids, use_cache=False).logits[0, :-1]
        shared = slice(min(logits.shape[1], teacher_logits.shape[1]))  # the rows that both heads have
        top_ids = teacher_logits[:, shared].topk(top_k).indices if top_k else None
        divergence, cross_entropy = token_losses(logits[:, shared], teacher_logits[:, shared], ids[0, 1:], top_ids)
        loss = (divergence + CE_WEIGHT * cross_entropy).sum() / targets
        parts = torch.autograd.grad(loss, list(student.parameters()))
        for gradient, part in zip(gradients.values(), parts, strict=True):
            gradient += part
        total += loss.item()
    return total, gradients


def relative_errors(found: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: float((found[name].detach() - exact[name]).norm() / exact[name].norm()) for name in exact}


def case_config(case: Case, data: Path, device: str, length: int) -> Config:
    """Without an optimizer the weights stay as they are, so one reference model serves all steps."""
    settings = {"run.device": device, "run.precision": "bf16", "run.peak_tflops": 1.0, "optim.name": "none"}
    settings |= {"model.path": case.student, "model.init": "random", "model.config": case.changes}
    settings |= {"teacher.path": case.teacher, "teacher.top_k": case.top_k}
    settings |= {"teacher.init": "random" if case.teacher in SIZES else "pretrained"}
    settings |= {"data.train": str(data), "data.shuffle": False, "loss.ce_weight": CE_WEIGHT}
    settings |= {"train.batch_size": BATCH_SIZE, "train.micro_batch_tokens": length, "model.max_seq_len": length}
    return make_config(settings)


def check(name: str, case: Case, arguments: argparse.Namespace, folder: Path) -> bool:
    """Prints a line for each step, and says whether all agree."""
    rng = random.Random(name)
    lengths = [rng.randint(arguments.length // 8, arguments.length) for _ in range(STEPS * BATCH_SIZE)]
    rows = [rng.choices(range(VOCAB), k=length) for length in lengths]
    data = write_rows(folder / f"{name}.jsonl", [{"input_ids": row} for row in rows])
    with only_warnings():
        started = start_stage(benchmark_stage(case_config(case, data, arguments.device, arguments.length)))
    started = started._replace(trainer=replace(started.trainer, keeps_gradient=True))
    inputs = started.stage.inputs
    peers = {
        dtype: [load_peer(model, inputs.device, dtype, **EAGER).eval() for model in (inputs.student, inputs.teacher)]
        for dtype in (torch.float32, torch.bfloat16)
    }

    all_agree = True
    for step in range(STEPS):
        step_rows = rows[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        loss = started.step()["loss"]
        exact_loss, exact = their_step(*peers[torch.float32], step_rows, case.top_k)
        _, plain = their_step(*peers[torch.bfloat16], step_rows, case.top_k)
        ours = relative_errors(our_gradients(started.engine, inputs.student.config), exact)
        theirs = relative_errors(plain, exact)
        worst = max(ours, key=lambda weight: ours[weight] / theirs[weight])
        # In a weight of few elements, transformers' errors may cancel by luck.
        agrees = all(ours[weight] <= FACTOR * max(theirs[weight], median(theirs.values())) for weight in ours)
        agrees = agrees and abs(loss / exact_loss - 1) < LOSS_TOLERANCE
        all_agree = all_agree and agrees
        print(
            f"{name}, step {step + 1}: loss {loss:.5f} against {exact_loss:.5f}; "
            f"median gradient error {median(ours.values()):.4f} against transformers' {median(theirs.values()):.4f}; "
            f"worst {ours[worst]:.4f} against {theirs[worst]:.4f}, in {worst}: {'agrees' if agrees else 'DIFFERS'}"
        )
    return all_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--length", type=int, default=700, help="the most tokens in a sample")
    parser.add_argument("--tiny", action="store_true", help="with tiny dense models, as the tests have")
    arguments = parser.parse_args()
    sys.modules["fla"] = None  # transformers would use it, and on Hopper it has had wrong gradients
    differing = []
    with tempfile.TemporaryDirectory() as folder:
        zoo = Zoo(Path(folder))
        for name in arguments.cases:
            case = CASES[name]
            if arguments.tiny:
                case = Case(str(zoo("qwen3")), changes={}, top_k=min(case.top_k, 8), teacher=str(zoo()))
            if not check(name, case, arguments, Path(folder)):
                differing.append(name)
            release_memory(torch.device(arguments.device))
    if differing:
        sys.exit(f"These differ from transformers: {', '.join(differing)}")


if __name__ == "__main__":
    main()
