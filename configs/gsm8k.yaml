# The same pair on GSM8K. docs/benchmarks.md says how to make the two data files.
base: quickstart
run:
  dir: runs/gsm8k
data:
  train: gsm8k-fit.jsonl
  val: gsm8k-held-out.jsonl
optim:
  lr: 3.0e-4
  warmup_steps: 2
  warmup_start_ratio: 0.3
train:
  steps: 32
  batch_size: 4
