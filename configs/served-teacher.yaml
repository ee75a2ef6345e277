# The quickstart's distillation, with the teacher behind a vLLM server. Start that first, and set teacher.url to it:
#   vllm serve HuggingFaceTB/SmolLM2-360M-Instruct --max-model-len 1024 \
#       --max-num-batched-tokens 2048 --gpu-memory-utilization 0.5
# The last two flags leave GPU memory for the student, and for the teacher's scores, which vLLM does not reserve.
# See docs/teachers.md#server-memory.
base: quickstart
run:
  dir: runs/served-teacher
teacher:
  url: http://localhost:8000
  top_k: 20  # vLLM's default cap. For more, start it with --max-logprobs
