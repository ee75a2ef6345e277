"""Every configuration key, with its type, default, meaning and allowed values.

docs/configuration.md has a row for each key, and a test holds that row to the field here. Rules that involve several
keys are in validation.py. The fields' names and order are those of a run's config.yaml.
"""

# ruff: noqa: RUF009 (`setting` returns a dataclass field, not a default that instances would share)

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from stillhouse.core.config.settings import (
    FRACTION,
    FRACTION_ABOVE_ZERO,
    FRACTION_BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Range,
    at_least,
    auto_size,
    setting,
    up_to,
)
from stillhouse.kernels.head.divergence import DIVERGENCES, TAILS

SPLITS = ("train", "val", "test")
DTYPES = ("auto", "bf16", "fp16", "fp32")
INITS = ("pretrained", "random")
QUANTIZATIONS = ("nf4",)
ATTENTION_PATHS = (
    "auto",
    "flash-attn-4",
    "flash-attn-3",
    "flash-attn-2",
    "varlen",
    "triton",
    "sdpa",
    "blocked",
    "maths",
)
RECOMPUTE_PARTS = ("norm", "attn_up_proj", "attn", "attn_down_proj", "mlp", "mlp_act", "layer")
OTHER_RECOMPUTE_PARTS = ("dispatch", "visual")  # of experts, and of the vision encoder

MAX_BATCH_SIZE = 2**20
MAX_PROCESSES = 1024  # that one process starts
MAX_TASK_ROWS = 10**8
MAX_BLOCKS = 4096  # layers in a model, or experts in a layer

SEED_RANGE = Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)
ZERO_STAGES = Range("1 or 3", lambda stage: stage in (1, 3))
JSD_BETA_RANGE = Range("strictly between 0 and 1 (the limits are forward_kl and reverse_kl)", lambda beta: 0 < beta < 1)


@dataclass
class TrackerConfig:
    project: str | None = setting(None, "The W&B project, or the MLflow experiment.")
    entity: str | None = setting(None, "The W&B user or team.")
    name: str | None = setting(None, "The run's name in W&B and MLflow.")
    tags: list[str] = setting([], "The run's tags in W&B and MLflow.")


@dataclass
class RunConfig:
    dir: str = setting("runs/example", "The run's folder.")
    seed: int = setting(0, "The seed of random weights, shuffling, dropout and sampling.", range=SEED_RANGE)
    device: str = setting("auto", "Where to run. `auto` takes a GPU if there is one.", choices=("auto", "cpu", "cuda"))
    precision: str = setting(
        "auto",
        "The training dtype. `auto` is bf16 on CUDA and fp32 on the CPU; fp16 uses loss scaling. "
        "Gradients, master weights and moments are always fp32.",
        choices=DTYPES,
    )
    export_dtype: str = setting(
        "auto",
        "The dtype of `final/`. `auto` is the training precision. Any narrower one is rounded stochastically.",
        choices=DTYPES,
    )
    log_to: list[str] = setting(
        [], "The trackers that get the metrics. `WANDB_MODE=offline` works.", choices=("tensorboard", "wandb", "mlflow")
    )
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    peak_tflops: float | None = setting(
        None, "Peak TFLOP/s of one device, for MFU. If unset, it is looked up or measured.", range=POSITIVE
    )
    profile_steps: list[int] = setting([], "The steps of which each rank writes a trace to `profile/`.", range=POSITIVE)
    branch_from: str | None = setting(
        None, "Another run's checkpoint, whose weights, optimizer and data position a new run starts from."
    )
    accept_changed: list[str] = setting(
        [],
        "The inputs whose content may differ from what the checkpoint records.",
        choices=("data", "model", "teacher", "reference", "cache", "code", "val"),
    )


@dataclass
class FreezeConfig:
    vocab: bool = setting(False, "Freezes the token embedding and the head.")
    all_but_last_n_layers: int | None = setting(
        None, "Freezes the decoder layers, except so many last ones.", range=NON_NEGATIVE
    )
    visual_encoder: bool = setting(False, "Freezes the vision encoder.")
    visual_aligner: bool = setting(False, "Freezes the aligner, which joins the vision encoder to the decoder.")
    patterns: list[str] = setting([], "Freezes the weights that match one of these patterns.")


@dataclass
class DropoutConfig:
    embedding: float = setting(
        0.0, "Dropout on the embeddings. The checkpoint's own rate is ignored.", range=FRACTION_BELOW_ONE
    )
    attention: float = setting(
        0.0, "Dropout on the attention probabilities. The checkpoint's own rate is ignored.", range=FRACTION_BELOW_ONE
    )
    residual: float = setting(
        0.0,
        "Dropout on what each block adds to the residual stream. The checkpoint's own rate is ignored.",
        range=FRACTION_BELOW_ONE,
    )


@dataclass
class LoraConfig:
    rank: int = setting(0, "The rank of the LoRA adapters. 0 turns LoRA off.", range=up_to(2**16, NON_NEGATIVE))
    alpha: float = setting(16.0, "An adapter's output is scaled by `alpha / rank`.", range=POSITIVE)
    dropout: float = setting(0.0, "Dropout on an adapter's input, except in routed experts.", range=FRACTION_BELOW_ONE)
    targets: Any = setting("all-linear", "The weights that get an adapter: `all-linear`, or a list of patterns.")
    experts: bool | None = setting(
        None, "Whether the targets reach routed experts. If unset they do, except with `rollout.url`."
    )
    tokens: Any = setting(
        None,
        "The tokens whose rows of the embedding and the head train, as ids or text. If unset, `model.add_tokens` and "
        "an end token that the base never learned.",
    )
    path: str | None = setting(None, "A PEFT adapter to continue from.")


@dataclass
class ModelConfig:
    path: str = setting(MISSING, "A hub id, a Hugging Face folder, a PEFT adapter or a Stillhouse checkpoint.")
    revision: str | None = setting(None, "The branch, tag or commit of a hub id.")
    family: str | None = setting(None, "Your own family, as `file.py:function`, for an architecture that we lack.")
    init: str = setting("pretrained", "`random` starts from scratch.", choices=INITS)
    config: dict[str, Any] = setting(
        {}, f"Changes to the model's shape, with at most {MAX_BLOCKS:,} layers or experts. They need `init: random`."
    )
    tokenizer: str | None = setting(None, "Another model's tokenizer, or `bytes`. If unset, that of `model.path`.")
    add_tokens: list[str] = setting([], "Tokens to add to the vocabulary. The embeddings grow if they must.")
    pad_token: str | None = setting(None, "The tokenizer's pad token. Training itself needs none.")
    trust_remote_code: bool = setting(False, "Lets a tokenizer run its own code.")
    max_seq_len: int = setting(
        2048, "The most tokens in a sample. Longer samples are cut at the end, and counted.", range=at_least(2)
    )
    attention: str = setting("auto", "The attention path. `auto` is the fastest that can run.", choices=ATTENTION_PATHS)
    recompute: list[str] = setting(
        [],
        "Activation checkpointing: the parts to recompute in the backward pass.",
        choices=RECOMPUTE_PARTS + OTHER_RECOMPUTE_PARTS,
    )
    activation_offloading: bool = setting(False, "Keeps the decoder's activations in pinned host memory.")
    visual_activation_offloading: bool = setting(False, "Keeps the vision encoder's activations in pinned host memory.")
    dropout: DropoutConfig = field(default_factory=DropoutConfig)
    quantize: str | None = setting(None, "Holds the base model in four bits, for QLoRA.", choices=QUANTIZATIONS)
    quantize_aware: str | None = setting(
        None, "Trains the projections as the four-bit weights that will be served.", choices=("int4",)
    )
    calibration_samples: int = setting(
        128,
        "With `quantize_aware`, the run's first samples by which the weights are rounded before training.",
        range=up_to(MAX_BATCH_SIZE, POSITIVE),
    )
    freeze: FreezeConfig = field(default_factory=FreezeConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass
class TeacherParallelConfig:
    tp: int | None = setting(None, "The teacher's tensor-parallel degree. If unset, the student's.", range=POSITIVE)
    ep: int | None = setting(None, "The teacher's expert-parallel degree. If unset, the student's.", range=POSITIVE)
    zero: int = setting(1, "3 shards the teacher's weights over the data-parallel ranks too.", range=ZERO_STAGES)
    micro_batch_tokens: Any = auto_size(
        int, "The most tokens in a teacher's micro-batch. It is chosen apart from the student's."
    )


@dataclass
class TeacherConfig:
    path: str | None = setting(
        None,
        "The model to distil from, or `self` for the student's starting weights. Without `align` it must share the "
        "student's vocabulary, and heads of different sizes are both cut to the rows that they share.",
    )
    revision: str | None = setting(None, "The branch, tag or commit of a hub id.")
    family: str | None = setting(None, "As `model.family`, for the teacher.")
    init: str = setting("pretrained", "`random` takes a named size, for planning and timing.", choices=INITS)
    quantize: str | None = setting(None, "Holds the teacher in four bits.", choices=QUANTIZATIONS)
    attention: str = setting("auto", "As `model.attention`, for the teacher.", choices=ATTENTION_PATHS)
    top_k: int | None = setting(
        None,
        "How many of the teacher's likeliest tokens the loss sees. 0 is the whole vocabulary, exactly. "
        "If unset, it is a cache's own k, 20 from a server, and else 64; "
        "but 0, where that can be, for any divergence but forward KL and for a temperature above 1.",
        range=NON_NEGATIVE,
    )
    cache: str | None = setting(
        None, "A folder of the teacher's scores. With it, training reads nothing of the teacher."
    )
    min_prob: float = setting(
        3e-4,
        "The teacher cache folds rarer entries into the tail. "
        "Under `loss.tail=renormalize`, the default keeps them all.",
        range=FRACTION_BELOW_ONE,
    )
    engine: str = setting(
        "auto",
        "What runs the teacher. `auto` is `native` for a supported family, and `transformers` for any other.",
        choices=("auto", "native", "transformers"),
    )
    trust_remote_code: bool = setting(False, "Lets the teacher's model and tokenizer run their own code.")
    url: str | None = setting(None, "A vLLM server that scores for the teacher. `path` then names the served model.")
    api_key_env: str | None = setting(None, "The environment variable that holds the key of the server at `url`.")
    align: str | None = setting(
        None,
        "`bytes` maps the teacher's top k onto the vocabulary of a student with another tokenizer.",
        choices=("bytes",),
    )
    prompt_template: str | None = setting(
        None, "The prompt that the teacher sees, as Jinja over the row's columns and `prompt`, the student's."
    )
    system: str | None = setting(None, "A system prompt that only the teacher sees.")
    ema: float | None = setting(
        None,
        "With `path: self`, the decay of a moving average of the student, which is then the teacher.",
        range=FRACTION_BELOW_ONE,
    )
    parallel: TeacherParallelConfig = field(default_factory=TeacherParallelConfig)


@dataclass
class GrpoConfig:
    kl_weight: float = setting(0.0, "The weight of the KL to the reference model.", range=NON_NEGATIVE)
    clip: float = setting(0.2, "The surrogate clips the importance ratio to 1 ± this.", range=POSITIVE)
    importance_cap: float = setting(2.0, "The importance ratio is truncated here.", range=at_least(1))
    mask_truncated: bool = setting(False, "Leaves completions that were cut short out of the policy loss.")


@dataclass
class DpoConfig:
    beta: float = setting(0.1, "DPO's β. A larger one keeps the model closer to the reference model.", range=POSITIVE)


@dataclass
class TermConfig:
    """One entry of `loss.terms`."""

    name: str = setting(MISSING, "The loss function, as `file.py:function` or `package.module:function`.")
    weight: float = setting(1.0, "The term's weight in the loss: any finite number.")


@dataclass
class LossConfig:
    ce_weight: float | None = setting(
        None,
        "The weight of cross-entropy, the loss of SFT and pretraining. "
        "If unset, it is 1, but 0 with a teacher, rollouts or DPO.",
        range=NON_NEGATIVE,
    )
    kd_weight: float | None = setting(
        None, "The weight of the divergence from the teacher. If unset, it is 1 with a teacher.", range=NON_NEGATIVE
    )
    policy_weight: float | None = setting(
        None, "The weight of GRPO's loss. If unset, it is 1 with rewards.", range=NON_NEGATIVE
    )
    gold_ce_weight: float = setting(
        0.0, "With rollouts, the weight of cross-entropy on the reference answers.", range=NON_NEGATIVE
    )
    dpo_weight: float = setting(0.0, "The weight of DPO's loss. It cannot go with rollouts.", range=NON_NEGATIVE)
    hidden_weight: float = setting(
        0.0,
        "The weight of 1 − cos between the student's and a live teacher's hidden states, at `hidden_layers`.",
        range=NON_NEGATIVE,
    )
    hidden_layers: list[Any] = setting(
        [],
        "The layers that are compared, from 0: each a student's layer, or `[student's, teacher's]`. "
        "If empty, the last of each quarter of the student.",
    )
    divergence: str = setting("forward_kl", "The divergence between the teacher and the student.", choices=DIVERGENCES)
    jsd_beta: float = setting(0.5, "The teacher's share of the mixture in JSD.", range=JSD_BETA_RANGE)
    temperature: float = setting(1.0, "τ, which divides the logits of both sides in the divergence.", range=POSITIVE)
    tail: str = setting(
        "bucket", "How the mass outside the teacher's top k counts: as one more outcome, or not at all.", choices=TAILS
    )
    router_z_weight: float = setting(0.0, "The weight of the router z-loss, for experts.", range=NON_NEGATIVE)
    router_balance_weight: float = setting(
        0.0, "The weight of the load-balancing loss, for experts.", range=NON_NEGATIVE
    )
    router_bias_rate: float = setting(
        0.0,
        "How far each step moves a router's selection bias toward an even load. 0 keeps the bias as it is.",
        range=NON_NEGATIVE,
    )
    grpo: GrpoConfig = field(default_factory=GrpoConfig)
    dpo: DpoConfig = field(default_factory=DpoConfig)
    terms: list[Any] = setting(
        [], "Your own losses, each a name or `{name, weight}`. They change no other weight's default.", entry=TermConfig
    )


@dataclass
class RowConfig:
    """How rows become samples. `data` sets these for every source, and a source may set its own."""

    prompt_key: str | None = setting(None, "The column that holds the prompt. If unset, it is detected.")
    response_key: str | None = setting(None, "The column that holds the response. If unset, it is detected.")
    text_key: str | None = setting(None, "The column that holds plain text. If unset, it is detected.")
    prompt_template: str | None = setting(None, "Jinja over the columns, in place of `prompt_key`.")
    response_template: str | None = setting(None, "Jinja over the columns, in place of `response_key`.")
    chat_template: str = setting(
        "auto", "`auto`, `none` or a Jinja file. `auto` is the student's template, else the teacher's."
    )
    chat_template_kwargs: dict[str, Any] = setting(
        {}, "Variables for the chat template, such as `enable_thinking`, or `strftime_now` for the date that it prints."
    )
    train_on: str = setting(
        "response",
        "Which tokens of a sample are targets. `last` is only a chat's final answer, also when answers are sampled.",
        choices=("response", "last", "all"),
    )
    system: str | None = setting(None, "A system prompt for the rows that have none.")
    filter: Any = setting(
        None,
        "Which rows to keep: columns with their values, or a Jinja expression. "
        "Set under `data`, it spares a `val` or `test` source that lacks its columns.",
    )
    skip_bad_rows: bool = setting(False, "Passes over broken rows, and counts them.")
    max_samples: int | None = setting(
        None,
        "Keeps the first so many rows of each source. Set under `data`, it limits only `train`. "
        f"A built-in task makes at most {MAX_TASK_ROWS:,}.",
        range=POSITIVE,
    )
    encoding: str | None = setting(None, "The encoding of text files, such as `cp1252`. If unset, it is UTF-8.")
    window: int | None = setting(
        None, "Plain text is cut into windows of so many tokens. If unset, `model.max_seq_len`.", range=POSITIVE
    )
    bos: bool | None = setting(None, "Opens each window with the BOS token. If unset, as the tokenizer does.")
    eos: bool = setting(False, "Closes each window with the EOS token.")
    cut: str = setting(
        "none",
        "Ends the prompt at a seeded point: anywhere in the sample (`random`), or inside its last answer (`response`). "
        "Only what follows is trained on or generated.",
        choices=("none", "random", "response"),
    )
    prompt_tokens: int | None = setting(
        None, "How many tokens of plain text are the prompt, when sampling. If unset, all.", range=POSITIVE
    )
    shots: int = setting(0, "How many few-shot examples go before each row.", range=NON_NEGATIVE)
    shots_from: dict[str, Any] = setting(
        {}, "The keys that turn this source into that of the examples, such as `{split: dev}`."
    )
    seed: int = setting(
        0, "The seed of cuts and tasks. It is not `run.seed`, so that one teacher cache serves every run."
    )
    options: dict[str, Any] = setting({}, "The options of a built-in task.")


@dataclass
class SourceConfig(RowConfig):
    """One entry of `data.train`, `data.val` or `data.test`."""

    path: str = setting(MISSING, "A file, a folder, a glob, a hub id or `task:NAME`.")
    name: str | None = setting(None, "The source's name in metrics. If unset, the file's.")
    teacher: str | None = setting(None, "Which of `teachers` scores the rows that have no `teacher` column.")
    format: str | None = setting(
        None,
        "The format, if the file's name does not tell.",
        choices=("json", "parquet", "arrow", "csv", "text", "hub"),
    )
    weight: float | None = setting(
        None, "The source's share of the training samples. Give every source one, or none.", range=POSITIVE
    )
    subset: str | None = setting(None, "The subset of a hub dataset.")
    split: str | None = setting(
        None, "The split of a hub dataset or a `save_to_disk` folder. If unset, `train`, `validation` or `test`."
    )
    revision: str | None = setting(None, "The branch, tag or commit of a hub dataset.")


@dataclass
class DataConfig(RowConfig):
    train: Any = setting(
        None, "The training data: a path, a source with its own keys, or a list of those.", entry=SourceConfig
    )
    val: Any = setting(None, "The validation data, given as `train` is.", entry=SourceConfig)
    test: Any = setting(None, "The test data, given as `train` is.", entry=SourceConfig)
    val_fraction: float = setting(0.0, "Holds out this share of `train`, in place of `val`.", range=FRACTION_BELOW_ONE)
    shuffle: bool = setting(True, "Shuffles the training samples. `false` keeps the files' order.")
    packing: bool = setting(True, "Packs samples end to end. `false` gives each sample its own micro-batch.")
    share_prefixes: bool = setting(True, "Computes a prefix once for all the samples or prompts that begin with it.")
    store_dir: str | None = setting(None, "The folder of the token store. If unset, `~/.cache/stillhouse/tokens`.")
    workers: int | None = setting(
        None, "How many processes tokenize. If unset, one for each core, up to 16.", range=up_to(MAX_PROCESSES)
    )


@dataclass
class ParallelConfig:
    tp: int = setting(1, "The tensor-parallel degree.", range=POSITIVE)
    pp: int = setting(1, "The pipeline-parallel degree.", range=POSITIVE)
    cp: int = setting(
        1, "The context-parallel degree: how many ranks share out the tokens of each micro-batch.", range=POSITIVE
    )
    ep: int = setting(
        1, "The expert-parallel degree: how many of the dp × cp ranks share out the experts.", range=POSITIVE
    )
    zero: int = setting(
        1,
        "The ZeRO stage. 1 shards the optimizer's state over the dp × cp ranks; 3 also weights and gradients.",
        range=ZERO_STAGES,
    )
    sequence_parallel: bool = setting(True, "Also splits the norms and the residual stream over `tp`.")
    virtual_stages: int = setting(
        1, "Pipeline stages on each rank. More than 1 interleaves the pipeline.", range=up_to(MAX_BLOCKS)
    )
    first_stage_layers: int | None = setting(
        None, "Layers in the first pipeline stage. If unset, the stages are balanced.", range=NON_NEGATIVE
    )
    last_stage_layers: int | None = setting(
        None, "Layers in the last pipeline stage. If unset, the balance counts the head's cost.", range=NON_NEGATIVE
    )
    distributed_dataloading: bool = setting(
        True, "Only the first pipeline stage's device gets the ids, and only the last one's the targets."
    )
    token_dispatch: str = setting(
        "alltoall", "The collective that takes tokens to their experts.", choices=("alltoall", "allgather")
    )
    timeout_seconds: float = setting(600.0, "The timeout of every collective.", range=up_to(10**9))


BUILT_IN_OPTIMIZERS = ("adamw", "muon", "sgd", "none")


@dataclass
class GroupConfig:
    """One entry of `optim.groups`."""

    pattern: str = setting(MISSING, "The pattern of the group's weights.")
    lr: float | None = setting(None, "The group's learning rate. If unset, the run's.", range=NON_NEGATIVE)
    weight_decay: float | None = setting(None, "The group's weight decay. If unset, the run's.", range=NON_NEGATIVE)
    name: str | None = setting(None, "The group's optimizer, as in `optim.name`. If unset, the run's.")


@dataclass
class OptimConfig:
    name: str = setting(
        "adamw",
        "The optimizer: `adamw`; `muon`, for the layers' matrices, with AdamW for the rest; `sgd`, without momentum; "
        "`none`, which changes nothing; or a `file.py:function` that returns any `torch.optim.Optimizer`.",
    )
    lr: float = setting(1e-5, "The peak learning rate.", range=NON_NEGATIVE)
    visual_lr: float | None = setting(
        None, "The learning rate of the vision encoder and the aligner. If unset, `lr`.", range=NON_NEGATIVE
    )
    betas: list[float] = setting([0.9, 0.95], "AdamW's β₁ and β₂.", range=FRACTION_BELOW_ONE)
    eps: float = setting(1e-8, "AdamW's ε.", range=POSITIVE)
    weight_decay: float = setting(
        0.0,
        "Decoupled weight decay. Norms and biases decay only in a group that holds nothing else.",
        range=NON_NEGATIVE,
    )
    max_grad_norm: float = setting(
        1.0, "The gradient is clipped to this norm. 0 turns clipping off.", range=NON_NEGATIVE
    )
    schedule: str = setting(
        "cosine",
        "The learning-rate schedule; `wsd` is warmup, stable, decay. As in transformers, step 1 is at time 0.",
        choices=("cosine", "linear", "constant", "wsd"),
    )
    warmup_steps: int = setting(0, "The warmup's length in steps. Set this or `warmup_ratio`.", range=NON_NEGATIVE)
    warmup_ratio: float | None = setting(None, "The warmup's length as a share of the run.", range=FRACTION)
    warmup_start_ratio: float = setting(0.0, "Where the warmup starts, as a share of `lr`.", range=FRACTION)
    min_lr_ratio: float = setting(0.0, "Where the decay ends, as a share of `lr`.", range=FRACTION)
    decay_ratio: float = setting(0.1, "The last share of the run, over which `wsd` falls linearly.", range=FRACTION)
    groups: list[GroupConfig] = setting(
        [], "Parameter groups, each `{pattern, name, lr, weight_decay}`. The first that matches a weight decides."
    )


@dataclass
class TrainConfig:
    steps: int | None = setting(
        None, "The run's length in optimizer steps, which run across epochs. Set this or `epochs`.", range=up_to(10**12)
    )
    epochs: float | None = setting(
        None,
        "The run's length in epochs; 1 if neither is set. Only a run in epochs ends on a short step.",
        range=up_to(10**9),
    )
    batch_size: int = setting(
        32, "The global batch: samples per optimizer step, over all ranks.", range=up_to(MAX_BATCH_SIZE)
    )
    micro_batch_tokens: Any = auto_size(
        int,
        "The most distinct tokens in a micro-batch; gradient accumulation makes up the step. A longer sample goes "
        "alone. `auto` fills the device.",
    )
    eval_every: int = setting(
        0,
        "Steps between evaluations. The last step is always evaluated, and only that one on `data.test`.",
        range=NON_NEGATIVE,
    )
    eval_first: bool = setting(False, "Also evaluates before step 1.")
    save_every: int = setting(0, "Steps between checkpoints. The last step is always saved.", range=NON_NEGATIVE)
    keep_last: int = setting(2, "How many checkpoints are kept.", range=POSITIVE)
    stage_mode: str = setting(
        "fresh",
        "Whether each of the `stages` has a new optimizer and schedule, or all share one.",
        choices=("fresh", "continuous"),
    )
    compile: bool = setting(False, "Compiles the layers.")
    callbacks: list[str] = setting([], "Your own callbacks, each `file.py:function` or `package.module:function`.")


@dataclass
class RewardConfig:
    """One entry of `rollout.rewards`."""

    name: str = setting(MISSING, "A built-in reward, `file.py:function` or `package.module:function`.")
    weight: float = setting(1.0, "The reward's weight in the total: any finite number.")


@dataclass
class RolloutConfig:
    mode: str = setting(
        "none",
        "Who samples the rollouts: the training ranks (`colocated`), or actors (`async`).",
        choices=("none", "colocated", "async"),
    )
    url: str | None = setting(None, "A vLLM server that samples the rollouts, and is sent each new version.")
    api_key_env: str | None = setting(None, "The environment variable that holds the key of the server at `url`.")
    max_new_tokens: int = setting(256, "The most tokens in a completion, or in one turn of an episode.", range=POSITIVE)
    temperature: float = setting(1.0, "The sampling temperature. 0 is greedy.", range=NON_NEGATIVE)
    top_p: float = setting(
        1.0,
        "Nucleus sampling; 1 is off. Tokens that tie with the last one kept are kept too.",
        range=FRACTION_ABOVE_ZERO,
    )
    top_k: int = setting(0, "Top-k sampling; 0 is off. Ties are kept, as for `top_p`.", range=NON_NEGATIVE)
    stop_tokens: list[Any] = setting([], "More tokens that end a completion, as ids or text.")
    samples_per_prompt: int = setting(1, "Completions for each prompt: GRPO's group size.", range=up_to(MAX_BATCH_SIZE))
    rewards: list[Any] = setting([], "The reward functions, each a name or `{name, weight}`.", entry=RewardConfig)
    tools: list[str] = setting([], "The functions that the model may call, each as `file.py:function`.")
    environment: str | None = setting(None, "A class, as `file.py:Class`, of which each episode gets an instance.")
    max_turns: int = setting(16, "The most turns that the model takes in an episode.", range=POSITIVE)
    tool_timeout_seconds: float = setting(60.0, "A call that takes longer fails.", range=up_to(10**9))
    max_result_chars: int = setting(8000, "A tool's result is cut after so many characters.", range=POSITIVE)
    max_concurrent_calls: int = setting(
        64, "The most calls that a rank runs at once. 1 suits tools that are not thread-safe.", range=POSITIVE
    )
    log_episodes: int = setting(4, "How many of each step's episodes go to `episodes.jsonl`.", range=NON_NEGATIVE)
    max_batch: Any = auto_size(int, "The most rows that a rank decodes at once. `auto` fills the device.")
    cache_gib: Any = auto_size(float, "The most memory for a rank's KV cache, in GiB.")
    actors: int = setting(0, "How many actors the learner starts itself.", range=up_to(MAX_PROCESSES, NON_NEGATIVE))
    actor_devices: list[str] = setting(
        [], "`cpu` or `cuda:N` for each of those. If empty, the GPUs after the learner's."
    )
    expected_actors: int = setting(
        1,
        "How many actors share each step's prompts. With another engine's: how many must be done at the end.",
        range=POSITIVE,
    )
    publish_every: int = setting(1, "Steps between the versions that the learner publishes.", range=POSITIVE)
    max_staleness: int = setting(2, "A record that is more versions behind than this is dropped.", range=NON_NEGATIVE)
    strict_versions: bool = setting(False, "A step holds records of one version only.")
    drain_threshold: int = setting(
        0,
        "With `strict_versions`, the learner may leave a version that is down to so many prompt groups.",
        range=NON_NEGATIVE,
    )
    max_backlog: int | None = setting(
        None,
        "Actors wait while so many prompt groups are unclaimed. "
        "If unset, two steps' worth; never less than one step's.",
        range=POSITIVE,
    )
    timeout_seconds: float = setting(
        600.0,
        "How long to wait for a reply from `url` or an async peer's sign of life; ten times that for its progress.",
        range=up_to(10**9),
    )

    @property
    def is_colocated(self) -> bool:
        return self.mode == "colocated"

    @property
    def has_actors(self) -> bool:
        return self.mode == "async"

    @property
    def is_on_policy(self) -> bool:
        """Whether the student trains on its own samples, whoever samples them."""
        return self.mode != "none"

    @property
    def has_episodes(self) -> bool:
        """Whether something answers the model's turns, so that it may take several."""
        return bool(self.tools) or self.environment is not None


@dataclass
class EvalConfig:
    metrics: list[str] = setting(
        [],
        "Metrics of generated answers: `rouge`, `bleu`, `bertscore`, or any reward function. "
        "A run's rewards are always reported.",
    )
    splits: list[str] = setting(["val", "test"], "The splits on which answers are generated.", choices=("val", "test"))
    max_samples: int | None = setting(
        None, "How many prompts of each source are answered. If unset, all.", range=POSITIVE
    )
    max_new_tokens: int | None = setting(
        None, "The most tokens in an answer. If unset, `rollout.max_new_tokens`.", range=POSITIVE
    )
    temperature: float = setting(0.0, "The sampling temperature. 0 is greedy.", range=NON_NEGATIVE)
    show_samples: int | None = setting(
        None,
        "How many answers of each source go to the console and the trackers. If unset, 2 when there are metrics.",
        range=NON_NEGATIVE,
    )
    bertscore_model: str = setting("roberta-large", "The model behind `bertscore`.")
    adapters: bool = setting(True, "Evaluates with the LoRA adapters. `false` evaluates the base model.")
    best_metric: str | None = setting(None, "Keeps the checkpoint that is best by this metric, such as `val_loss`.")
    best_mode: str = setting(
        "auto", "Which way is best. `auto` minimizes losses, KL and perplexity.", choices=("auto", "min", "max")
    )
    export_best: bool = setting(False, "Exports the best checkpoint as `final/`.")


@dataclass
class StageConfig:
    """One entry of `stages`."""

    name: str = setting(MISSING, "The stage's name, and that of its folder.")
    steps: int = setting(MISSING, "The stage's length in optimizer steps.")
    overrides: dict[str, Any] = setting({}, "The keys that differ from the run's, nested or dotted.")


@dataclass
class Config:
    """A whole run's settings, as `load_config` returns them. Each field is a section of docs/configuration.md."""

    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    teachers: dict[str, TeacherConfig] = setting({}, "Several teachers by name, each with the keys of `teacher`.")
    loss: LossConfig = field(default_factory=LossConfig)
    data: DataConfig = field(default_factory=DataConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    stages: list[StageConfig] = setting([], "The run's stages, in order. Without any, the run is one stage.")
