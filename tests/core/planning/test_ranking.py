"""Which layouts `stillhouse plan` puts first, and what it counts."""

import shlex

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.commands.plan import plan
from tests.support.commands import command

SHAPES = ["model.init=random", "model.tokenizer=null"]
SMALL = [*SHAPES, "model.path=smollm2-135m", "teacher.path=smollm2-360m", "teacher.init=random"]
ALONE = [*SHAPES, "model.path=llama-3-8b", "teacher.path=null"]


def first(overrides, gpus, *keys, gib=79):
    row = plan("quickstart", overrides, gpus, 8, gib).rows[0]
    return [row[key] for key in keys]


def test_a_small_model_is_data_parallel():
    assert first([*SMALL, "train.batch_size=64"], 8, "dp", "zero", "teacher zero") == [8, 1, 1]


def test_long_rollouts_favour_tp_which_reads_the_weights_faster():
    job = [*ALONE, "model.max_seq_len=2304", "train.batch_size=32", "rollout.mode=colocated", "teacher.path=self"]
    job += ["model.lora.rank=8"]
    assert first([*job, "rollout.max_new_tokens=16"], 4, "tp") == [1]
    assert first([*job, "rollout.max_new_tokens=2048"], 4, "tp") == [4]


def test_zero_3_and_cp_are_chosen_where_only_they_help_and_the_command_has_them():
    # A quantized model has no tp, and one sample leaves dp and pp without work.
    job = [*ALONE, "model.lora.rank=8", "model.quantize=nf4", "train.batch_size=1", "model.max_seq_len=8192"]
    assert first(job, 4, "cp", "zero") == [4, 1]
    tight = plan("quickstart", job, 4, 8, 5.5)
    chosen = load_config("quickstart", shlex.split(tight.command)[6:]).parallel
    assert (chosen.cp, chosen.zero) == (4, 3)


def teacher_seconds(bench, teachers):
    settings = {"model.path": bench.zoo(), "train.batch_size": 8, "model.max_seq_len": 30, "teachers": teachers}
    rows = plan(str(bench.config(settings)), [], 1, 8, 79).step_rows
    return sum(float(row["estimated seconds"]) for row in rows if row["part"] == "teachers")


def test_each_native_teacher_is_timed_on_its_share_and_a_served_one_is_not(bench):
    native = {"path": bench.zoo()}
    served = {"path": bench.zoo(), "url": "http://teacher.invalid"}  # the planner asks no server
    whole = teacher_seconds(bench, {"a": native, "b": native})
    assert whole > 0
    assert teacher_seconds(bench, {"a": native, "b": served}) == pytest.approx(whole / 2, rel=0.01)
    assert teacher_seconds(bench, {"a": served, "b": served}) == 0


def test_a_teacher_of_one_stage_stays_off_the_command_line(bench, caplog):
    taught = {"name": "b", "steps": 1, "overrides": {"teacher.path": "self"}}
    path = str(bench.config({"stages": [{"name": "a", "steps": 1}, taught]}))
    load_config(path, shlex.split(plan(path, [], 1, 8, 79).command)[6:])
    assert "Add to their overrides: teacher.parallel.tp: 1" in caplog.text


def test_flags_replace_the_devices_figures(capsys):
    def seconds(*flags):
        job = [*SHAPES, "model.path=smollm2-135m", "teacher.path=null", "train.batch_size=256"]
        command("plan", "quickstart", *job, "--gpus", 1, "--memory", 79, *flags)
        output = capsys.readouterr().out
        assert "Times are estimates" in output
        return float(next(line for line in output.splitlines() if line.startswith("| step")).split("|")[2])

    assert seconds("--device", "A100", "--tflops", 10) == pytest.approx(10 * seconds("--tflops", 100), rel=0.02)
    with pytest.raises(SystemExit):
        seconds("--node-bandwidth", "nan")
