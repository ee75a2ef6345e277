# Fine-tunes Qwen2.5-VL with its encoder frozen. Rows have "images" and typed content parts. Pass data.train=FILE.
run:
  dir: runs/vision
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  max_seq_len: 4096
  recompute: [norm, mlp_act]
  freeze: {visual_encoder: true}
data:
  train: ${bundled:sums-train.jsonl}
optim:
  lr: 1.0e-5
  visual_lr: 2.0e-6
