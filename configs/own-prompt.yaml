# On-policy distillation from a teacher that sees a system prompt and each row's reference answer, while the student
# sees only the question. It takes minutes on a CPU.
base: on-policy
run:
  dir: runs/own-prompt
teacher:
  system: You are a careful tutor. Show the sum, then give the result in one short sentence.
  prompt_template: "{{ prompt }}\n\nA correct answer is:\n{{ completion }}\n\nNow answer in your own words."
