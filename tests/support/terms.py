"""Loss terms and callbacks that tests name in their configs."""

import json

import torch


def focal(logprobs):
    return -((1 - logprobs.exp()) ** 2) * logprobs, {"label_probability": logprobs.exp(), "one": 1.0}


def total_variation(student_topk, teacher_topk, **others):
    return 0.5 * (student_topk.exp() - teacher_topk.exp()).abs().sum(1)


def squared_mean(logprobs, sample_indices):
    """Each token gets the square of its sample's mean, times one more than the sample's index."""
    same = (sample_indices[:, None] == sample_indices).to(logprobs.dtype)
    return (same @ logprobs / same.sum(1)) ** 2 * (1 + sample_indices)


def drift(logprobs, reference_logprobs):
    return (logprobs - reference_logprobs) ** 2


def reinforce(policy_logprobs, sampler_logprobs, advantages, policy_mask):
    return -advantages * policy_mask * (policy_logprobs - sampler_logprobs).exp()


def z_loss(student_logits):
    return student_logits.logsumexp(1) ** 2


def huge(logprobs):
    return -3000 * logprobs


def watch(event, step, metrics, run_dir, checkpoint):
    whole = checkpoint is not None and (checkpoint / "index.json").exists()
    with open(run_dir / "events.jsonl", "a") as file:
        file.write(json.dumps([event, step, sorted(metrics), whole]) + "\n")
    return {f"after_{event}": torch.tensor(step * 10)}


def stop_after_step(event, step):
    return {"stop": event == "step" and step == 2}


def stop_after_evaluation(event, step):
    return {"stop": event == "evaluation" and step == 2}


def stop_after_save(event, step):
    return {"stop": event == "save" and step == 2}


def fail_at_2(step):
    if step == 2:
        raise KeyError("no such chart")
