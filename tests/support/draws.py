"""A seed gives a whole run: its models, objective and optimizer, six unlike steps, and two ways to carry it out."""

import random
from dataclasses import dataclass

from stillhouse.core.config.schema import RECOMPUTE_PARTS
from tests.support.families import IMAGE_TOKEN, cases
from tests.support.tiny import WITH_IMAGES

STEPS = 6
ALL_FAMILIES = sorted(name for name, case in cases().items() if case.shipped)
EXPERT_COUNTS = {"num_experts", "num_local_experts", "n_routed_experts"}
WITH_EXPERTS = [family for family in ALL_FAMILIES if any(map(cases()[family].config.get, EXPERT_COUNTS))]
WITH_PLAIN_ROUTERS = ["mixtral", "qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_moe_text"]
WITH_THREE_HEADS = ["gpt2", "qwen2_5_vl", "deepseek_v3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_moe"]
WITH_THREE_HEADS += ["glm4_moe_lite", "qwen3_next"]
# With their odds. Those of the first three kinds run in Stillhouse's layers, on a layout of their own.
TEACHER_KINDS = {"native": 4, "own prompt": 1, "several": 1, "cached": 2, "self": 1, "average": 1}
TEACHER_KINDS |= {"transformers": 1, "served": 1}
OBJECTIVES = ("cross-entropy", "distillation", "dpo", "on-policy distillation", "grpo")
WORLDS = {1: 1, 2: 10, 3: 3, 4: 6, 6: 0.4, 8: 0.3}  # with their odds: every rank costs a process
TEACHER_NAMES = ("a", "b")  # of several
STOP_TOKENS = [7, 8, 9, 10, 11, 12, IMAGE_TOKEN]  # so an image token can only end a completion


@dataclass(frozen=True)
class Leg:
    """How a run is carried out, before or after its stop. None of it may change the result."""

    world: int
    settings: dict
    bucket_elements: int  # small buckets are reduced while backward still runs, as those of a real model are
    head_rows: int  # in a chunk of the fused head


@dataclass(frozen=True)
class Teacher:
    kind: str
    family: str

    @property
    def has_own_layout(self):
        return self.kind in ("native", "own prompt", "several")


@dataclass(frozen=True)
class Draw:
    seed: int
    family: str
    objective: str
    has_images: bool
    teacher: Teacher | None
    lora: dict | None  # options for PEFT
    settings: dict  # the other keys that decide the result
    rows_per_step: int
    steps: list[str]  # what each step's rows are like; see `draw_rows.py`
    has_val: bool
    stop_after: int
    legs: tuple[Leg, Leg]

    @property
    def has_rollouts(self):
        return "rollout.mode" in self.settings

    @property
    def teacher_kind(self):
        return self.teacher and self.teacher.kind


def teacher_of_row(number):
    """Among several. Some steps go to one teacher alone."""
    return TEACHER_NAMES[number % 5 in (1, 3)]


def chance(rng, probability):
    return rng.random() < probability


def _choose_family(rng, families):
    """Unlike with `rng.choice`, a new family changes only those draws that it wins."""
    salt = rng.random()
    return max(families, key=lambda family: random.Random(f"{salt} {family}").random())


def _divisors(number, most):
    return [divisor for divisor in range(1, most + 1) if number % divisor == 0]


def _teacher(rng, family, objective, has_images):
    if objective not in ("distillation", "on-policy distillation") and not chance(rng, 0.2):
        return None
    odds = dict(TEACHER_KINDS)
    if objective in ("on-policy distillation", "grpo"):
        del odds["cached"]
    if has_images:
        del odds["transformers"], odds["served"]
    (kind,) = rng.choices(list(odds), list(odds.values()))
    if has_images or kind in ("self", "average"):
        return Teacher(kind, family)
    # transformers' grouped matmul takes no experts of such odd sizes.
    left_out = [*WITH_IMAGES, *(WITH_EXPERTS if kind == "transformers" else [])]
    return Teacher(kind, _choose_family(rng, [other for other in ALL_FAMILIES if other not in left_out]))


def _distillation(rng, kind):
    """With several teachers, each takes the keys of `teacher`."""
    settings = {
        "teacher.top_k": rng.choice([2, 8] if kind in ("cached", "served") else [0, 0, 2, 8, 61]),
        "loss.divergence": rng.choice(["forward_kl", "reverse_kl", "jsd"]),
        "loss.temperature": 1.0 if kind == "served" else rng.choice([1.0, 2.0]),
        "loss.kd_weight": rng.choice([1.0, 0.6]),
    }
    if kind in ("self", "average"):  # or the student, which starts as its teacher, would never move
        settings["loss.ce_weight"] = 0.4
    if kind == "average":
        settings["teacher.ema"] = 0.6
    if kind == "transformers":
        settings["teacher.engine"] = "transformers"
    if kind == "own prompt":
        settings["teacher.prompt_template"] = "hint {{ number }}: {{ prompt }}"
    if settings["loss.divergence"] == "jsd":
        settings["loss.jsd_beta"] = 0.3
    if settings["teacher.top_k"]:
        settings["loss.tail"] = rng.choice(["bucket", "bucket", "renormalize"])
    return settings


def _rollouts(rng, objective):
    settings = {
        "rollout.mode": "colocated",
        "rollout.max_new_tokens": 4,
        "rollout.samples_per_prompt": rng.choice([2, 3] if objective == "grpo" else [1, 2]),
        "rollout.temperature": rng.choice([1.0, 0.7]),
        "rollout.stop_tokens": STOP_TOKENS,
        "rollout.rewards": ["tests.support.replay:recorded"],
        "loss.policy_weight": 0.8 if objective == "grpo" else 0.0,
        "loss.gold_ce_weight": rng.choice([0.0, 0.3]),
    }
    if objective == "grpo":
        settings["loss.grpo.kl_weight"] = rng.choice([0.0, 0.2])
        settings["loss.grpo.mask_truncated"] = chance(rng, 0.3)
    return settings


def _loss(rng, family, objective):
    settings = {"loss.ce_weight": 1.0 if objective == "cross-entropy" else rng.choice([0.0, 0.4])}
    if objective == "dpo":
        settings |= {"loss.dpo_weight": 1.0, "loss.dpo.beta": 0.3}
    if objective in ("on-policy distillation", "grpo"):
        settings |= _rollouts(rng, objective)
    if chance(rng, 0.3):
        name = rng.choice(["squared_mean", "squared_mean", "drift"])
        settings["loss.terms"] = [{"name": f"tests.support.terms:{name}", "weight": 0.02}]
    if family in WITH_PLAIN_ROUTERS and chance(rng, 0.6):
        settings |= {"loss.router_balance_weight": 0.3, "loss.router_z_weight": 0.05}
    return settings


def _optimizer(rng):
    settings = {"optim.name": "sgd", "optim.lr": 0.02}
    if chance(rng, 0.5):
        # With a small ε, Adam would blow the rounding noise of a zero gradient up into a full-sized update.
        settings = {"optim.name": "adamw", "optim.lr": 0.004, "optim.eps": 1e-3}
    settings["optim.max_grad_norm"] = rng.choice([0.0, 2.0])
    settings["optim.weight_decay"] = rng.choice([0.0, 0.1])
    settings["optim.schedule"] = rng.choice(["constant", "linear"])
    return settings


def _lora(rng, family):
    if not chance(rng, 0.35):
        return None
    options = {"use_dora": chance(rng, 0.25)}
    if family == "gpt2":
        return options
    attention = ["q_proj", "v_proj", "o_proj"]
    if family == "phi3":
        return options
    if family in WITH_EXPERTS or cases()[family].outer or chance(rng, 0.3):
        options["target_modules"] = list(cases()[family].lora_targets or attention)
    if cases()[family].outer:
        options["exclude_modules"] = ".*vision_tower.*"
    if family in WITH_EXPERTS and not options["use_dora"]:  # PEFT has no DoRA for experts
        options["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    if family in ("mistral", "qwen2", "qwen3") and chance(rng, 0.5):  # their heads are not tied
        on_vocabulary = {"target_modules": [*attention, "embed_tokens", "lm_head"]}
        options = rng.choice([on_vocabulary, options | {"modules_to_save": ["lm_head"]}])
    elif len(family) % 2:  # by no draw, so that the seeds keep their other choices
        options["trainable_token_indices"] = [41, 5, 13, 30]
    return options


def _freezable(family):
    """Some of the family's modules."""
    if family == "gpt2":
        return ["wpe", "ln_2"]
    lacking = {"mixtral": ["up_proj"], "gpt_oss": ["up_proj"], "deepseek_v3": ["k_proj"], "phi3": ["k_proj", "up_proj"]}
    lacking |= {"glm4_moe_lite": ["k_proj"], "granitemoehybrid": ["up_proj"], "granite4_experts": ["up_proj"]}
    if family.startswith("lfm2"):
        return ["k_proj", "conv.conv", "ffn_norm", "w3"]
    modules = ["k_proj", "o_proj", "post_attention_layernorm", "up_proj"]
    return [module for module in modules if module not in lacking.get(family, [])]


def _freezing(rng, family, has_images):
    settings = {}
    if chance(rng, 0.25):
        settings["model.freeze.vocab"] = True
    if chance(rng, 0.25):
        settings["model.freeze.all_but_last_n_layers"] = rng.randint(1, 3)
    if chance(rng, 0.25):
        settings["model.freeze.patterns"] = [rng.choice(_freezable(family))]
    if has_images and chance(rng, 0.3):
        settings[rng.choice(["model.freeze.visual_encoder", "model.freeze.visual_aligner"])] = True
    return settings


def _steps(rng, objective, has_images):
    kinds = ["mixed", "mixed", "long", "two tokens"]
    if objective != "dpo":  # a pair always has targets
        kinds += ["one row with targets", "no targets"]
    steps = ["mixed", *rng.sample(kinds * 2, STEPS - 2), "one row"]
    if has_images:
        steps[rng.choice([1, 2])] = "images"
        steps[4] = rng.choice(["images", "one image"])
        if steps[3] == "no targets":  # the text between the images is a file of its own, which must have some
            steps[3] = "mixed"
    return steps


def _tp_and_ep(rng, ranks, family, is_quantized, least_ep=1):
    """For the ranks of one pipeline stage."""
    most_tp = 3 if family in WITH_THREE_HEADS else 4
    tp = rng.choice(_divisors(ranks // least_ep, 1 if is_quantized else most_tp))
    if family not in WITH_EXPERTS:
        return tp, 1
    eps = [ep for ep in (2, 4) if (ranks // tp) % ep == 0]
    return tp, rng.choice([least_ep, *eps, *eps])


def _layout(rng, world, family, live_teacher, settings):
    # Ranks are set aside for ep first, or tp and pp would seldom leave it any.
    least_ep = 2 if family in WITH_EXPERTS and world % 2 == 0 and chance(rng, 0.6) else 1
    pp = rng.choice([1, *_divisors(world // least_ep, 4)])
    tp, ep = _tp_and_ep(rng, world // pp, family, "model.quantize" in settings, least_ep)
    dp = world // (tp * pp)
    layout = {"parallel.tp": tp, "parallel.pp": pp, "parallel.ep": ep}
    layout["parallel.cp"] = rng.choice(_divisors(dp, dp))
    layout["parallel.zero"] = rng.choice([1, 3])
    if tp > 1:
        layout["parallel.sequence_parallel"] = chance(rng, 0.6)
    if pp == 2:
        layout["parallel.virtual_stages"] = rng.choice([1, 2])
    if pp > 1:
        layout["parallel.distributed_dataloading"] = chance(rng, 0.8)
    if pp > 1 and chance(rng, 0.2):
        layout[rng.choice(["parallel.first_stage_layers", "parallel.last_stage_layers"])] = 0
    if live_teacher:
        teacher_tp, teacher_ep = _tp_and_ep(rng, world // pp, live_teacher, "teacher.quantize" in settings)
        layout |= {"teacher.parallel.tp": teacher_tp, "teacher.parallel.ep": teacher_ep}
        layout["teacher.parallel.zero"] = rng.choice([1, 3])
        layout["teacher.parallel.micro_batch_tokens"] = rng.choice([20, 500])
    if ep > 1 or layout.get("teacher.parallel.ep", 1) > 1:
        layout["parallel.token_dispatch"] = rng.choice(["alltoall", "allgather"])
    return layout


def _leg(rng, family, live_teacher, settings, has_val, has_images):
    (world,) = rng.choices(list(WORLDS), list(WORLDS.values()))
    how = _layout(rng, world, family, live_teacher, settings)
    if chance(rng, 0.75):
        how["train.micro_batch_tokens"] = rng.choice([16, 30, 70, 500])
        # By a generator of its own, so that the seeds keep their other choices.
        how["data.share_prefixes"] = chance(random.Random(str(how)), 0.85)
    else:
        how["data.packing"] = False
    parts = list(RECOMPUTE_PARTS)
    if family in WITH_EXPERTS:
        parts.append("dispatch")
    if has_images:
        parts += ["visual"]
        how["model.visual_activation_offloading"] = chance(rng, 0.3)
    how["model.recompute"] = rng.sample(parts, rng.choice([0, 0, 1, 2, 4]))
    how["model.activation_offloading"] = chance(rng, 0.3)
    how["model.attention"] = rng.choice(["auto", "auto", "maths"])
    how["train.save_every"] = rng.choice([0, 0, 2])
    if has_val:
        how["train.eval_every"] = rng.choice([1, 2])
        if chance(rng, 0.4):  # the sampler then runs between the steps too
            how |= {"eval.show_samples": 1, "eval.max_new_tokens": 2}
    if "rollout.mode" in settings:
        how["rollout.max_batch"] = rng.choice([2, 16])
    return Leg(world, how, bucket_elements=rng.choice([1500, 6000, 10**6]), head_rows=rng.choice([5, 64]))


def draw(seed):
    rng = random.Random(seed)
    family = _choose_family(rng, WITH_IMAGES if chance(rng, 0.15) else ALL_FAMILIES)
    has_images = family in WITH_IMAGES and chance(rng, 0.7)
    objective = rng.choices(OBJECTIVES, weights=[3, 5, 2, 2, 1.5])[0]
    settings = {"run.seed": seed} | _loss(rng, family, objective) | _optimizer(rng) | _freezing(rng, family, has_images)
    teacher = _teacher(rng, family, objective, has_images)
    live_teacher = teacher.family if teacher and teacher.has_own_layout else None
    if teacher:
        settings |= _distillation(rng, teacher.kind)
    lora = _lora(rng, family)
    if lora is not None and chance(rng, 0.15):
        settings["model.quantize"] = "nf4"
    if live_teacher and chance(rng, 0.08):
        settings["teacher.quantize"] = "nf4"

    has_val = chance(rng, 0.3)
    first = _leg(rng, family, live_teacher, settings, has_val, has_images)
    second = first if chance(rng, 0.2) else _leg(rng, family, live_teacher, settings, has_val, has_images)
    return Draw(
        seed=seed,
        family=family,
        objective=objective,
        has_images=has_images,
        teacher=teacher,
        lora=lora,
        settings=settings,
        rows_per_step=rng.choice([2, 3] if objective == "dpo" or "rollout.mode" in settings else [2, 4, 5]),
        steps=_steps(rng, objective, has_images),
        has_val=has_val,
        stop_after=rng.choice([2, 3, 3, 4]),
        legs=(first, second),
    )


def parse_seeds(text):
    """The seeds of `--draws`, such as `0:300` or `17,40`."""
    seeds = []
    for part in text.split(","):
        first, _, stop = part.partition(":")
        seeds.extend(range(int(first), int(stop)) if stop else [int(first)])
    return seeds
