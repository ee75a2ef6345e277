# GRPO under LoRA on the Countdown game, after a short SFT stage that teaches the answer's format.
# It is sized for a GPU.
run:
  dir: runs/countdown
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  max_seq_len: 512
  lora: {rank: 16, alpha: 32}
loss:
  grpo: {kl_weight: 0.001}
data:
  train: task:countdown
  val: task:countdown
  options: {length: 3}
optim:
  lr: 3.0e-5
train:
  batch_size: 128  # completions: 16 prompts, with 8 each
  micro_batch_tokens: 8192
  save_every: 50
rollout:
  mode: colocated
  max_new_tokens: 128
  samples_per_prompt: 8
  rewards:
    - countdown_correct
    - {name: countdown_format, weight: 0.1}
    - {name: countdown_valid_numbers, weight: 0.1}
    - {name: countdown_proximity, weight: 0.2}
stages:
  - name: format  # SFT on the task's worked solutions, so with no rollouts
    steps: 30
    overrides:
      optim.lr: 3.0e-4
      loss.grpo.kl_weight: 0.0
      rollout: {mode: none, rewards: [], samples_per_prompt: 1}
      eval.metrics: [countdown_correct, countdown_format]
  - name: three-numbers
    steps: 200
  - name: four-numbers
    steps: 300
    overrides: {data.options.length: 4}
