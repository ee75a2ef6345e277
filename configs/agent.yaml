# Distils granite-4.0-350m into a pruned copy of itself, on the student's own episodes with two tools.
run:
  dir: runs/agent
model:
  path: runs/agent-start
  max_seq_len: 640
teacher:
  path: ibm-granite/granite-4.0-350m
loss:
  divergence: reverse_kl
data:
  train: task:orders
  val: task:orders
rollout:
  mode: colocated
  environment: stillhouse.configs.shop:Shop
  max_turns: 6
  max_new_tokens: 48
optim:
  lr: 1.0e-4
train:
  steps: 16
  batch_size: 4
