# GRPO on rollouts from a vLLM server, which gets the new weights before each step. It must see run.dir, and belongs on
# a private network. Start it first, and set rollout.url to it:
#   VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --max-model-len 1024 \
#       --gpu-memory-utilization 0.5    # the rest is for the student, if it trains on the same GPU
run:
  dir: runs/served-rollouts
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_seq_len: 512
data:
  train: ${bundled:sums-train.jsonl}
optim:
  lr: 5.0e-6
train:
  batch_size: 16  # completions: 4 prompts, with 4 each
rollout:
  mode: colocated
  url: http://localhost:8000
  max_new_tokens: 64
  samples_per_prompt: 4
  rewards: [final_number]
