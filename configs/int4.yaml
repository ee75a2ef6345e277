# Makes SmolLM2-135M-Instruct a four-bit model, on 256 problems of GSM8K's train.jsonl. GPTQ rounds it, and then it
# learns from its unrounded self. It takes minutes on a CPU.
run:
  dir: runs/int4
  export_dtype: bf16  # of what is not in four bits
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_seq_len: 512
  quantize_aware: int4
  freeze: {vocab: true}
teacher:
  path: self
data:
  train: {path: train.jsonl, max_samples: 256}
  val_fraction: 0.004
optim:
  lr: 1.0e-5
  weight_decay: 0
train:
  batch_size: 8
  eval_first: true
