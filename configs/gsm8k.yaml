# The quickstart's distillation, on GSM8K's training split, of which 30 problems are held out.
# It needs `pip install datasets`, or pass data.train=FILE with a copy of GSM8K's train.jsonl.
base: quickstart
run:
  dir: runs/gsm8k
data:
  train: {path: openai/gsm8k, subset: main}
  val: null  # in place of the quickstart's
  val_fraction: 0.004
optim:
  lr: 3.0e-4
  warmup_steps: 2
  warmup_start_ratio: 0.3
train:
  steps: 32
  batch_size: 4
