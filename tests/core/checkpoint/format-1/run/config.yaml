# The resolved configuration of this Stillhouse run.
run:
  dir: run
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
model:
  path: model
  revision: null
  tokenizer: null
  trust_remote_code: false
  max_seq_len: 2048
  recompute: []
  activation_offloading: false
  freeze:
    vocab: false
    all_but_last_n_layers: null
    patterns:
    - v_proj
teacher:
  path: null
  revision: null
  top_k: null
  cache: null
  min_prob: 0.0003
  parallel:
    tp: null
    micro_batch_tokens: null
loss:
  ce_weight: 1.0
  kd_weight: 0.0
  divergence: forward_kl
  jsd_beta: 0.5
  temperature: 1.0
  tail: bucket
data:
  prompt_key: null
  response_key: null
  text_key: null
  prompt_template: null
  response_template: null
  chat_template: auto
  chat_template_kwargs: {}
  train_on: response
  filter: null
  skip_bad_rows: false
  max_samples: null
  encoding: null
  window: null
  bos: null
  eos: false
  train: rows.jsonl
  val: null
  test: null
  val_fraction: 0.0
  shuffle: true
  packing: true
  store_dir: null
  workers: null
parallel:
  tp: 2
  pp: 1
  sequence_parallel: true
  virtual_stages: 1
  first_stage_layers: null
  last_stage_layers: null
  distributed_dataloading: true
  timeout_seconds: 600.0
optim:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup_steps: 0
  warmup_ratio: null
  warmup_start_ratio: 0.0
  min_lr_ratio: 0.0
  decay_ratio: 0.1
  groups: []
train:
  steps: 4
  epochs: null
  batch_size: 3
  micro_batch_tokens: 2048
  eval_every: 0
  eval_first: false
  save_every: 2
  keep_last: 2
