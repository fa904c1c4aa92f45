import gzip
import os
import pkgutil
import pty
import re
import shlex
import subprocess
import sys
import termios

import numpy as np
import pytest

from examples import own_pipeline
from fedbeam import checkpoints
from fedbeam.cli import build_parser, commands
from fedbeam.cli.arguments import duration
from tests.support.commands import FEDBEAM, fedbeam_command
from tests.support.corpus import Case, snapshot
from tests.support.plans import sum_run

CASE = Case("fedavg_momentum-v1")
PLAN, INITIAL = CASE.folder / "plan.pb", CASE.folder / "initial.ckpt"
COMMANDS = [module.name for module in pkgutil.iter_modules(commands.__path__)]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses(command, cli):
    examples = cli(command, "--help").out.partition("\nexample:\n")[2].replace("\\\n", "")
    words = shlex.split(examples.splitlines()[0])

    assert words[:2] == ["fedbeam", command]
    assert build_parser().parse_known_args(words[1:])[1] == []


def test_help_loads_nothing_heavy():
    code = """if True:
        import sys, fedbeam.cli
        fedbeam.cli.build_parser()
        print(sorted({"apache_beam", "tensorflow", "numpy", "fsspec"} & set(sys.modules)))
    """

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_two_commands_give_the_next_model_with_no_noise(tmp_path):
    (tmp_path / "plan.gz").write_bytes(gzip.compress(PLAN.read_bytes()))
    (tmp_path / "first [1]").write_bytes(gzip.compress(INITIAL.read_bytes()))
    files = ("--plan", "plan.gz", "--checkpoint", "first [1]")

    started = fedbeam_command("init", "my run*", *files, "--min-clients", 2, cwd=tmp_path)
    done = fedbeam_command(
        "round", "my run*/", "--round", 1, "--updates", CASE.updates(1), cwd=tmp_path
    )

    assert (started.status, started.err, done.status, done.err) == (0, "", 0, "")
    assert done.out.startswith("Round 1 committed: 5 accepted, 0 rejected, in ")
    assert f"{tmp_path}/my run*/rounds/000001/savepoint.ckpt" in done.out


def test_a_terminal_shows_a_progress_bar(tmp_path):
    CASE.upload(CASE.init(tmp_path, shard_size=2), 1)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))

    subprocess.run(
        [FEDBEAM, "round", tmp_path], stdout=subprocess.DEVNULL, stderr=theirs, check=True
    )

    assert re.search(r"Folding.*3/3", os.read(ours, 1 << 16).decode())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plan", "absent.pb", "--checkpoint", INITIAL], "absent.pb does not exist"),
        (["--plan", PLAN, "--checkpoint", "absent.ckpt"], "absent.ckpt does not exist"),
        (["--plan", CASE.folder, "--checkpoint", INITIAL], "Give the plan.pb in it"),
        (["--plan", INITIAL, "--checkpoint", INITIAL], "no Federated Compute plan"),
        (["--plan", CASE.folder / "case.json"], "no Federated Compute plan"),
        (["--plan", os.devnull], "0 phases"),
        (["--plan", PLAN, "--checkpoint", PLAN], "not a checkpoint"),
        (
            ["--plan", PLAN, "--checkpoint", Case("count_sum-v1").folder / "initial.ckpt"],
            "is missing",
        ),
        (
            ["--plan", PLAN, "--checkpoint", Case("mime_lite-v1").folder / "initial.ckpt"],
            "does not fit",
        ),
        (["--plan", CASE.updates(1)], "is a folder. Give a file"),
        (["--plan", PLAN, "--checkpoint", CASE.folder], "Give the initial.ckpt in it"),
        (["--plan", PLAN, "--checkpoint", INITIAL, "--phase", "v2"], "no v2 phase"),
        (["--plan", "nonsense://plan.pb"], "nonsense://"),
    ],
)
def test_a_wrong_input_gives_one_paragraph_and_changes_nothing(flags, message, tmp_path, cli):
    done = cli("init", tmp_path / "run", *flags, "--min-clients", 2)

    assert done.status in (1, 2)
    assert message in done.err and done.err.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["fedavg_momentum-v1", "fedavg_momentum-v2"])
def test_a_checkpoint_with_another_shape_is_refused(name, tmp_path):
    tensors = checkpoints.decode(INITIAL.read_bytes())
    tensors[kernel] = tensors[kernel := "server/global_model_weights/trainable/0"].T

    with pytest.raises(ValueError, match=rf"{kernel} is float32\[3, 4\]"):
        Case(name).init(tmp_path, checkpoint=checkpoints.encode(tensors))


def test_init_finds_the_checkpoint_beside_the_plan_or_asks_for_it(tmp_path, cli):
    (lone := tmp_path / "plan.pb").write_bytes(PLAN.read_bytes())

    assert cli("init", tmp_path / "a", "--plan", PLAN, "--min-clients", 2).status == 0
    refused = cli("init", tmp_path / "b", "--plan", lone, "--min-clients", 2)

    assert (tmp_path / "a/rounds/000000/savepoint.ckpt").read_bytes() == INITIAL.read_bytes()
    assert refused.status == 2 and "with --checkpoint" in refused.err


def test_a_damaged_npz_model_is_explained(tmp_path, cli):
    np.savez_compressed(file := tmp_path / "model.npz", w=np.arange(999.0))
    file.write_bytes(file.read_bytes()[:60] + b"\xff" * 40 + file.read_bytes()[100:])

    done = cli("init", tmp_path / "run", "--model", file, "--min-clients", 2)

    assert done.status == 1 and "no intact .npz file" in done.err


def test_init_replaces_nothing(tmp_path, cli):
    run = CASE.train(tmp_path / "run", 1)
    (tmp_path / "plan.pb").write_bytes(b"someone's work")
    (tmp_path / "file").touch()
    before = snapshot(tmp_path)

    for folder in (run, tmp_path, tmp_path / "file"):
        done = cli("init", folder, "--plan", PLAN, "--checkpoint", INITIAL, "--min-clients", 2)
        assert (done.status, done.err.count("\n")) == (1, 1)

    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ([], 75),
        (["--round", 1, "--updates", "absent"], 75),
        (["--updates", CASE.updates(1)], 2),
        (["--rond", 1], 2),
        (["--runer=DirectRunner"], 2),
        (["--direct_num_workers=many"], 2),
        (["--round", 0], 2),
        (["stray"], 2),
    ],
)
def test_exit_statuses(flags, status, tmp_path, cli):
    before = snapshot(CASE.init(tmp_path))

    done = cli("round", tmp_path, *flags)

    assert (done.status, done.out) == (status, "")
    assert snapshot(tmp_path) == before


def test_a_clients_name_cannot_drive_the_terminal(tmp_path, cli):
    sum_run(tmp_path).upload({"a": 1, "\x1b[2J\n\u202e" + os.fsdecode(b"\xff"): b"bad"})

    assert r"rejected \x1b[2J\n\u202e\udcff" in cli("round", tmp_path).out


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5s", 1.5), ("10 Min", 600), ("1h30m", 5400)]
)
def test_durations(text, seconds):
    assert duration(text) == seconds


def test_the_transforms_work_in_a_pipeline_of_ones_own(tmp_path):
    CASE.upload(CASE.init(tmp_path / "run"), 1)

    own_pipeline.main(str(tmp_path / "run"), str(tmp_path / "log"))

    assert (tmp_path / "log").read_text() == "round 1: 5 accepted\n"
