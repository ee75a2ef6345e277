# The resolved configuration of this Stillhouse run.
run:
  dir: adapter-run
  seed: 0
  device: cpu
  precision: fp32
  export_dtype: fp32
  log_to: []
  tracker:
    project: null
    entity: null
    name: null
    tags: []
  peak_tflops: 1.0
  profile_steps: []
  branch_from: null
  accept_changed: []
model:
  path: experts-model
  revision: null
  init: pretrained
  config: {}
  tokenizer: null
  add_tokens: []
  pad_token: null
  trust_remote_code: false
  max_seq_len: 2048
  attention: auto
  recompute: []
  activation_offloading: false
  visual_activation_offloading: false
  dropout:
    embedding: 0.0
    attention: 0.0
    residual: 0.0
  quantize: null
  freeze:
    vocab: false
    all_but_last_n_layers: null
    visual_encoder: false
    visual_aligner: false
    patterns: []
  lora:
    rank: 2
    alpha: 16.0
    dropout: 0.0
    targets: all-linear
    path: null
teacher:
  path: null
  revision: null
  init: pretrained
  quantize: null
  attention: auto
  top_k: null
  cache: null
  min_prob: 0.0003
  engine: auto
  trust_remote_code: false
  url: null
  api_key_env: null
  align: null
  prompt_template: null
  system: null
  ema: null
  parallel:
    tp: null
    ep: null
    zero: 1
    micro_batch_tokens: auto
teachers: {}
loss:
  ce_weight: 1.0
  kd_weight: 0.0
  policy_weight: null
  gold_ce_weight: 0.0
  dpo_weight: 0.0
  hidden_weight: 0.0
  hidden_layers: []
  divergence: forward_kl
  jsd_beta: 0.5
  temperature: 1.0
  tail: bucket
  router_z_weight: 0.0
  router_balance_weight: 0.0
  router_bias_rate: 0.0
  grpo:
    kl_weight: 0.0
    clip: 0.2
    importance_cap: 2.0
    mask_truncated: false
  dpo:
    beta: 0.1
  terms: []
data:
  prompt_key: null
  response_key: null
  text_key: null
  prompt_template: null
  response_template: null
  chat_template: auto
  chat_template_kwargs: {}
  train_on: response
  system: null
  filter: null
  skip_bad_rows: false
  max_samples: null
  encoding: null
  window: null
  bos: null
  eos: false
  cut: none
  prompt_tokens: null
  shots: 0
  shots_from: {}
  seed: 0
  options: {}
  train: plain.jsonl
  val: null
  test: null
  val_fraction: 0.0
  shuffle: true
  packing: true
  store_dir: null
  workers: null
parallel:
  tp: 1
  pp: 1
  cp: 1
  ep: 1
  zero: 1
  sequence_parallel: true
  virtual_stages: 1
  first_stage_layers: null
  last_stage_layers: null
  distributed_dataloading: true
  token_dispatch: alltoall
  timeout_seconds: 600.0
optim:
  name: adamw
  lr: 0.01
  visual_lr: null
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: constant
  warmup_steps: 0
  warmup_ratio: null
  warmup_start_ratio: 0.0
  min_lr_ratio: 0.0
  decay_ratio: 0.1
  groups: []
train:
  steps: 2
  epochs: null
  batch_size: 2
  micro_batch_tokens: 128
  eval_every: 0
  eval_first: false
  save_every: 0
  keep_last: 1
  stage_mode: fresh
  compile: false
  callbacks: []
rollout:
  mode: none
  url: null
  api_key_env: null
  max_new_tokens: 256
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop_tokens: []
  samples_per_prompt: 1
  rewards: []
  max_batch: auto
  cache_gib: auto
  actors: 0
  actor_devices: []
  expected_actors: 1
  publish_every: 1
  max_staleness: 2
  strict_versions: false
  drain_threshold: 0
  max_backlog: null
  timeout_seconds: 600.0
eval:
  metrics: []
  splits:
  - val
  - test
  max_samples: null
  max_new_tokens: null
  temperature: 0.0
  show_samples: null
  bertscore_model: roberta-large
  adapters: true
  best_metric: null
  best_mode: auto
  export_best: false
stages: []
