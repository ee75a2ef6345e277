# Trains a tiny Llama from scratch to reverse and to sort digits. It needs no download, and takes minutes on a CPU.
run:
  dir: runs/tasks
model:
  path: llama-tiny
  init: random
  config: {width: 64, depth: 3, mlp_width: 192, context: 32}
  max_seq_len: 32
data:
  train: ["task:reverse", "task:sort"]
  val: ["task:reverse", "task:sort"]
optim:
  lr: 3.0e-3
  warmup_steps: 30
train:
  steps: 700
  batch_size: 48
  micro_batch_tokens: 2048
  eval_every: 100
  eval_first: true
eval:
  metrics: [exact_match]
  max_new_tokens: 8
