# Distils one Qwen3.5 hybrid into another, on text. Pass data.train=FILE.
run:
  dir: runs/hybrid
model:
  path: Qwen/Qwen3.5-2B
  max_seq_len: 4096
teacher:
  path: Qwen/Qwen3.5-9B
data:
  train: ${bundled:sums-train.jsonl}
  chat_template_kwargs: {enable_thinking: false}
