run: {device: cpu, peak_tflops: 1.0}
model: {path: experts-model}
data: {train: plain.jsonl}
optim: {name: adamw, lr: 0.01, schedule: constant}
train: {steps: 2, batch_size: 2, micro_batch_tokens: 128, keep_last: 1}
