run: {dir: run, device: cpu}
model: {path: model, freeze: {patterns: [v_proj]}}
data: {train: rows.jsonl}
optim: {lr: 0.01, eps: 1.0e-4}
train: {steps: 4, batch_size: 3, save_every: 2}
