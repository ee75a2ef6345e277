# Multiple choice on MMLU (Hendrycks et al., 2021), scored per subject: `stillhouse eval mmlu`.
# It needs `pip install datasets`.
# `stillhouse train mmlu` first fine-tunes on the subjects' validation questions.
run:
  dir: runs/mmlu
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  prompt_template: "{{ question }}{% for choice in choices %}\n{{ 'ABCDEFGHIJ'[loop.index0] }}. {{ choice }}{% endfor %}\nAnswer:"
  response_template: "{{ 'ABCDEFGHIJ'[answer | int] }}"
  shots: 5
  shots_from: {split: dev}
  train: {path: cais/mmlu, subset: all, split: validation, shots: 0}
  test:
    - {path: cais/mmlu, subset: astronomy, name: astronomy}
    - {path: cais/mmlu, subset: high_school_biology, name: biology}
    - {path: cais/mmlu, subset: world_religions, name: religions}
eval:
  metrics: [multiple_choice]
  max_new_tokens: 4
