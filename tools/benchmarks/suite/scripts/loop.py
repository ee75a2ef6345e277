"""A bare training loop: gradient accumulation, clipping and fused AdamW, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from stillhouse.tools.benchmarks.suite.scripts.batches import batches, load_model, load_tokenizer, read_samples
from stillhouse.tools.benchmarks.suite.scripts.losses import Loss, Student

LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Loop:
    model: str
    data: str
    device: str
    batch_size: int  # samples in a step
    batch_tokens: int  # the most in a padded batch
    loss: Callable[[Student], Loss] = Loss
    metric: str = "loss"  # or `target_tokens`
    model_options: dict[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    make_model: Callable[[], Any] | None = None  # in the place of that

    def run(self, pause: Callable[[], None], on_step: Callable[[float], None] = lambda value: None) -> list[float]:
        """Trains for one epoch, and returns each step's metric."""
        if self.make_model is None:
            model = load_model(self.model, self.device, trains=True, **self.model_options)
        else:
            model = self.make_model()
        tokenizer = load_tokenizer(self.model)
        samples = read_samples(self.data, tokenizer)
        loss = self.loss(Student(model, tokenizer, self.data))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

        values = []
        steps = [samples[start : start + self.batch_size] for start in range(0, len(samples), self.batch_size)]
        for step, upcoming in zip(steps, [*steps[1:], []], strict=True):
            pause()
            loss.prefetch([*step, *upcoming])
            targets = sum(sample.target_count for sample in step)
            total = torch.zeros((), device=self.device)
            for batch in batches(step, self.batch_tokens):
                with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
                    share = loss.summed(batch) / targets
                share.backward()
                total += share.detach()
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            loss.after_update()
            values.append({"loss": total.item(), "target_tokens": targets}[self.metric])
            on_step(values[-1])
        pause()
        return values
