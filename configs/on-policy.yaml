# On-policy distillation: the student answers the quickstart's prompts, and the teacher scores each token of the
# answers. It takes minutes on a CPU.
base: quickstart
run:
  dir: runs/on-policy
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
loss:
  divergence: reverse_kl
optim:
  lr: 5.0e-5
train:
  batch_size: 8  # completions: 4 prompts, with 2 each
rollout:
  mode: colocated
  max_new_tokens: 64
  samples_per_prompt: 2
