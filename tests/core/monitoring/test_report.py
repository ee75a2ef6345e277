import base64
import json
from html.parser import HTMLParser

import pytest

from stillhouse.core.monitoring.report import plotted_metrics, read_runs, user_metrics
from tests.support.commands import command

HOSTILE = '<script>alert(1)</script><img src="x"> $\\nope$ &amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_two_runs_one_of_them_in_progress(bench):
    rows = bench.file([{"prompt": HOSTILE, "completion": HOSTILE}])
    settings = {"data.val": rows, "eval": {"metrics": ["exact_match"], "max_new_tokens": 3}, "train.steps": 3}
    first = bench.train(settings | {"run.dir": bench.folder / "$\\nope$ <b>"})
    second = bench.train({"optim.lr": 0.125, "teacher.path": bench.zoo(seed=1)})
    (second / "final").rename(second / "elsewhere")
    with (second / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "loss": null}\n{"step": 3, "lo')
    command("report", first, second, "--output", bench.folder / "out/both.html")
    page = Page(bench.folder / "out/both.html")
    (picture,) = (attributes["src"] for tag, attributes in page.tags if "src" in attributes or "href" in attributes)
    assert base64.b64decode(picture.split(",")[1]) == (bench.folder / "out/both.png").read_bytes()
    assert not {"script", "b"} & {tag for tag, _ in page.tags} and page.texts.count(HOSTILE) == 2
    assert {"optim.lr", "0.125", "val_exact_match", "not finished", first.name} <= set(page.texts)
    assert "optim.eps" not in page.texts
    assert [user_metrics(run) for run in read_runs([first, second])] == [[], []]


def test_a_run_before_its_first_step_and_a_folder_that_is_none(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("report", tmp_path)
    assert "no metrics.jsonl" in capsys.readouterr().err
    (tmp_path / "metrics.jsonl").touch()
    command("report", tmp_path)
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_dpo_and_the_users_metrics_are_plotted_and_listed(tmp_path):
    rows = []
    for step in (1, 2):
        dpo = {"loss": 1 / step, "dpo_loss": 1 / step, "dpo_margin": 0.5, "dpo_accuracy": 0.75}
        rows.append({"step": step, **dpo, "kd_loss": 0.0, "tokens": 9, "data_seconds": 0.1, "focal_loss": 0.0})
        rows.append({"step": step, HOSTILE: 0.125, "probe/a": step, "state": True, "never_finite": None})
        rows.append({"step": step, "val_dpo_margin": 0.25, "val_dpo_margin/a": 0.25, "val_probe/a": 1.0})
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    built_in = ["loss", "dpo_margin", "dpo_accuracy", "val_dpo_margin"]
    users = ["val_probe/a", "focal_loss", HOSTILE, "probe/a", "state"]
    assert plotted_metrics(read_runs([tmp_path])) == built_in + users

    command("report", tmp_path)
    page = Page(tmp_path / "report.html")
    assert {HOSTILE, "0.125", "dpo_margin", "probe/a", "not finished"} <= set(page.texts)
    assert "script" not in {tag for tag, _ in page.tags}
