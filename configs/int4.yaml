# Makes SmolLM2-135M-Instruct a four-bit model, on the first problems of GSM8K's train.jsonl. It is calibrated on up
# to 256 of them, and then learns from its unrounded self. It takes minutes on a CPU.
run:
  dir: runs/int4
  export_dtype: bf16  # of what is not in four bits
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_seq_len: 512
  quantize_aware: int4
  calibration_samples: 256
  freeze: {vocab: true}  # so that it stays exact in bf16
teacher:
  path: self
data:
  train: train.jsonl
  max_samples: 280
  val_fraction: 0.1
optim:
  lr: 2.0e-6  # the student starts so near its teacher that a higher rate only adds noise
  weight_decay: 0
  groups: [{pattern: "*norm*", lr: 1.0e-4}]
train:
  steps: 8
  batch_size: 8
  eval_first: true
