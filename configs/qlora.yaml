# QLoRA: the quickstart with an adapter on a four-bit base, and a four-bit teacher.
# It needs `pip install bitsandbytes`.
base: quickstart
run:
  dir: runs/qlora
model:
  quantize: nf4
  lora: {rank: 16, alpha: 32}
teacher:
  quantize: nf4
optim:
  lr: 1.0e-3
