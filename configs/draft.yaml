# Makes a draft for SmolLM2-135M-Instruct, for speculative decoding. With GSM8K's train.jsonl here, first cut the draft
# out of the teacher, and write the teacher's own answers, which are the text that a draft has to continue:
#   stillhouse prune HuggingFaceTB/SmolLM2-135M-Instruct runs/draft-start --data train.jsonl --samples 32 --layers 15
#   stillhouse generate HuggingFaceTB/SmolLM2-135M-Instruct --prompts train.jsonl --output teacher-answers.jsonl \
#     --temperature 1 --max-new-tokens 128 data.max_samples=320
run:
  dir: runs/draft
model:
  path: runs/draft-start
  max_seq_len: 512
  freeze: {vocab: true}
teacher:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
loss:
  divergence: total_variation
data:
  train: teacher-answers.jsonl
  val_fraction: 0.1
optim:
  lr: 1.0e-3
  warmup_steps: 4
train:
  steps: 64
  batch_size: 4
  eval_first: true
