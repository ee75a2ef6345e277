# The student answers the quickstart's prompts, and learns from a moving average of itself that has been shown the
# reference answer. It needs no other model. It takes minutes on a CPU.
base: on-policy
run:
  dir: runs/self-distillation
teacher:
  path: self
  ema: 0.9  # null teaches with the starting weights
  prompt_template: |-
    {{ prompt }}

    A correct answer is: {{ completion }}

    Now answer the question yourself, as briefly.
