# Distils granite-4.0-350m into a pruned copy of itself, on the student's own episodes in configs/shop.py.
# First make the student:
#   stillhouse generate ibm-granite/granite-4.0-350m --config agent --prompts task:orders --output teacher.jsonl \
#     data.max_samples=48 model.max_seq_len=640
#   stillhouse prune ibm-granite/granite-4.0-350m runs/agent-start --data teacher.jsonl --samples 8 --layers 26
run:
  dir: runs/agent
model:
  path: runs/agent-start
  max_seq_len: 640
teacher:
  path: ibm-granite/granite-4.0-350m
  top_k: 0
loss:
  divergence: forward_kl  # the reverse KL learns little of what the student never samples, and at first it makes no calls
data:
  train: task:orders
  val: task:orders
rollout:
  mode: colocated
  environment: stillhouse.configs.shop:Shop
  max_turns: 6
  max_new_tokens: 32
optim:
  lr: 1.0e-5
  schedule: wsd
  decay_ratio: 0.4
  warmup_steps: 4
  warmup_start_ratio: 0.2
train:
  steps: 12
  batch_size: 4
  eval_first: true
eval:
  max_samples: 40
