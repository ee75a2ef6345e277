# The quickstart, with its teacher run by transformers. A family that Stillhouse lacks needs only its teacher.path,
# since teacher.engine=auto then chooses transformers. It takes minutes on a CPU.
base: quickstart
run:
  dir: runs/any-teacher
teacher:
  engine: transformers
