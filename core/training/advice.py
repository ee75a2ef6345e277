"""What to change when a run does not fit in memory."""

from stillhouse.core.config.schema import Config
from stillhouse.core.errors import first_line
from stillhouse.parallel.mesh import Mesh


def out_of_memory_advice(config: Config, mesh: Mesh, error: Exception) -> str:
    """Only settings that are not in use yet, the cheapest first."""
    model, teacher, tokens = config.model, config.teacher, config.train.micro_batch_tokens or config.model.max_seq_len
    live, lora = teacher.path and not teacher.cache, model.lora.rank or model.lora.path
    remedies = {
        f"train.micro_batch_tokens={tokens // 2} (a longer sample still goes alone)": config.data.packing,
        "model.recompute=[norm,mlp_act]": not model.recompute,
        "model.recompute=[layer]": "layer" not in model.recompute,
        "model.activation_offloading=true": not model.activation_offloading,
        "a lower rollout.cache_gib": config.rollout.mode == "colocated",
        "teacher.top_k=64": live and teacher.top_k == 0,
        "a higher teacher.parallel.tp": live and mesh.world.size > 1,
        "teacher.cache": live and config.rollout.mode == "none",
        "teacher.quantize=nf4": live and not teacher.quantize,
        "a higher parallel.tp or parallel.pp": mesh.dp.size > 1,
        "model.lora.rank=16": not lora,
        "model.quantize=nf4": lora and not model.quantize,
    }
    return (
        f"Out of memory on {mesh.describe_rank()}: {first_line(error).partition(' GPU ')[0]} "
        f"These would help: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}. "
        "`stillhouse plan` lists the layouts that fit"
    )
