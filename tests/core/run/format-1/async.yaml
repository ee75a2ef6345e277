run: {dir: async-run, device: cpu, peak_tflops: 1.0}
model: {path: model}
teacher: {path: teacher, top_k: 4}
data: {train: plain.jsonl}
rollout: {mode: async, actors: 1, max_new_tokens: 2}
optim: {name: sgd, lr: 0.01, schedule: constant}
train: {steps: 1, batch_size: 2, micro_batch_tokens: 128, keep_last: 1}
