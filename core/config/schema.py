"""Every configuration key, with its type and default. docs/configuration.md describes them."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

AUTO = "auto"


@dataclass
class TrackerConfig:
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)


@dataclass
class RunConfig:
    dir: str = "runs/example"
    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    export_dtype: str = "auto"
    log_to: list[str] = field(default_factory=list)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    peak_tflops: float | None = None
    profile_steps: list[int] = field(default_factory=list)


@dataclass
class FreezeConfig:
    vocab: bool = False
    all_but_last_n_layers: int | None = None
    visual_encoder: bool = False
    visual_aligner: bool = False
    patterns: list[str] = field(default_factory=list)


@dataclass
class DropoutConfig:
    embedding: float = 0.0
    attention: float = 0.0
    residual: float = 0.0


@dataclass
class LoraConfig:
    rank: int = 0
    alpha: float = 16.0
    dropout: float = 0.0
    targets: Any = "all-linear"  # or patterns
    path: str | None = None


@dataclass
class ModelConfig:
    path: str = MISSING
    revision: str | None = None
    init: str = "pretrained"
    config: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    add_tokens: list[str] = field(default_factory=list)
    pad_token: str | None = None
    trust_remote_code: bool = False
    max_seq_len: int = 2048
    attention: str = "auto"
    recompute: list[str] = field(default_factory=list)
    activation_offloading: bool = False
    visual_activation_offloading: bool = False
    dropout: DropoutConfig = field(default_factory=DropoutConfig)
    quantize: str | None = None
    freeze: FreezeConfig = field(default_factory=FreezeConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass
class TeacherParallelConfig:
    tp: int | None = None
    ep: int | None = None
    micro_batch_tokens: Any = AUTO  # or a whole number


@dataclass
class TeacherConfig:
    path: str | None = None
    revision: str | None = None
    init: str = "pretrained"
    quantize: str | None = None
    attention: str = "auto"
    top_k: int | None = None
    cache: str | None = None
    min_prob: float = 3e-4
    parallel: TeacherParallelConfig = field(default_factory=TeacherParallelConfig)


@dataclass
class GrpoConfig:
    kl_weight: float = 0.0
    clip: float = 0.2
    importance_cap: float = 2.0
    mask_truncated: bool = False


@dataclass
class LossConfig:
    ce_weight: float | None = None
    kd_weight: float | None = None
    policy_weight: float | None = None
    gold_ce_weight: float = 0.0
    divergence: str = "forward_kl"
    jsd_beta: float = 0.5
    temperature: float = 1.0
    tail: str = "bucket"
    router_z_weight: float = 0.0
    router_balance_weight: float = 0.0
    grpo: GrpoConfig = field(default_factory=GrpoConfig)


@dataclass
class RowConfig:
    """How rows become samples. `data` sets these for every source, and a source may set its own."""

    prompt_key: str | None = None
    response_key: str | None = None
    text_key: str | None = None
    prompt_template: str | None = None
    response_template: str | None = None
    chat_template: str = "auto"
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    train_on: str = "response"
    filter: Any = None
    skip_bad_rows: bool = False
    max_samples: int | None = None
    encoding: str | None = None
    window: int | None = None
    bos: bool | None = None
    eos: bool = False
    cut: str = "none"
    prompt_tokens: int | None = None
    shots: int = 0
    shots_from: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class SourceConfig(RowConfig):
    path: str = MISSING
    name: str | None = None
    format: str | None = None
    weight: float | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


@dataclass
class DataConfig(RowConfig):
    # Each split is a path, the keys of a SourceConfig, or a list of those.
    train: Any = None
    val: Any = None
    test: Any = None
    val_fraction: float = 0.0
    shuffle: bool = True
    packing: bool = True
    store_dir: str | None = None
    workers: int | None = None


SPLITS = ("train", "val", "test")


@dataclass
class ParallelConfig:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    sequence_parallel: bool = True
    virtual_stages: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    distributed_dataloading: bool = True
    token_dispatch: str = "alltoall"
    timeout_seconds: float = 600.0


@dataclass
class GroupConfig:
    pattern: str = MISSING
    lr: float | None = None
    weight_decay: float | None = None


@dataclass
class OptimConfig:
    name: str = "adamw"
    lr: float = 1e-5
    visual_lr: float | None = None
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    schedule: str = "cosine"
    warmup_steps: int = 0
    warmup_ratio: float | None = None
    warmup_start_ratio: float = 0.0
    min_lr_ratio: float = 0.0
    decay_ratio: float = 0.1
    groups: list[GroupConfig] = field(default_factory=list)


@dataclass
class TrainConfig:
    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 32
    micro_batch_tokens: Any = AUTO  # or a whole number
    eval_every: int = 0
    eval_first: bool = False
    save_every: int = 0
    keep_last: int = 2
    stage_mode: str = "fresh"
    compile: bool = False


@dataclass
class RolloutConfig:
    mode: str = "none"
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_tokens: list[Any] = field(default_factory=list)
    samples_per_prompt: int = 1
    rewards: list[Any] = field(default_factory=list)  # names, or the keys of a RewardConfig
    max_batch: Any = AUTO  # or a whole number
    cache_gib: Any = AUTO  # or a number
    actors: int = 0
    actor_devices: list[str] = field(default_factory=list)
    expected_actors: int = 1
    publish_every: int = 1
    max_staleness: int = 2
    strict_versions: bool = False
    drain_threshold: int = 0
    max_backlog: int | None = None
    timeout_seconds: float = 600.0


@dataclass
class RewardConfig:
    name: str = MISSING
    weight: float = 1.0


@dataclass
class EvalConfig:
    metrics: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=lambda: ["val", "test"])
    max_samples: int | None = None
    max_new_tokens: int | None = None
    temperature: float = 0.0
    show_samples: int | None = None
    bertscore_model: str = "roberta-large"
    adapters: bool = True
    best_metric: str | None = None
    best_mode: str = "auto"
    export_best: bool = False


@dataclass
class StageConfig:
    name: str = MISSING
    steps: int = MISSING
    overrides: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    data: DataConfig = field(default_factory=DataConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    stages: list[StageConfig] = field(default_factory=list)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def escaped(value: Any) -> Any:
    """Keeps a literal ${ from being read back as an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value
