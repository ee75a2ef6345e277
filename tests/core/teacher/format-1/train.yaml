run: {dir: run, device: cpu}
model: {path: model}
teacher: {cache: cache, top_k: 6}
data: {train: rows.jsonl}
