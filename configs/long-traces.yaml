# Llama 3.3 70B teaches Llama 3.1 8B on reasoning traces of up to 32,768 tokens, on two nodes of eight 80 GB GPUs.
# The layout is within 2% of the fastest that `stillhouse plan long-traces --gpus 16 --memory 79` gives. It fits in a
# dry run (docs/scaling.md#dry-runs), and has not been run on GPUs. Both models are gated on the Hub.
# Pass data.train=FILE.
run:
  dir: runs/long-traces
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  max_seq_len: 32768
teacher:
  path: meta-llama/Llama-3.3-70B-Instruct
  parallel: {tp: 1, ep: 1, zero: 3}
data:
  train: ${bundled:sums-train.jsonl}
parallel:
  cp: 4
  zero: 3
optim:
  lr: 1.0e-5
  warmup_ratio: 0.03
train:
  batch_size: 32
  save_every: 100
