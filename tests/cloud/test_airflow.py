import os
import subprocess

import pytest

from tests.support.cloud_environments import ROOT, new_environment
from tests.support.cloud_runs import savepoint, start, upload
from tests.support.commands import FEDBEAM

pytestmark = pytest.mark.slow

# `dag.test()` does not raise when a task fails.
RUN_DAG = """
import datetime, sys
from airflow_dag import fedbeam_rounds
dag = fedbeam_rounds()
for task in dag.tasks:
    task.retries = 0
dag.get_task("run_round").timeout = 0
for day in map(int, sys.argv[1:]):
    run = dag.test(logical_date=datetime.datetime(2020, 1, day, tzinfo=datetime.UTC))
    failed = [each.task_id for each in run.get_task_instances() if each.state == "failed"]
    print("OUTCOME", run.state, *failed, file=sys.__stdout__)
"""


def test_retries_and_backfills_never_advance_twice(tmp_path, expected):
    airflow = ["apache-airflow-core==3.4.*", "apache-airflow-providers-standard"]
    python = new_environment(tmp_path / "airflow", *airflow)
    folder = start(tmp_path / "run")
    upload(folder, round=2)
    upload(folder, round=3, count=11)
    (dags := tmp_path / "dags").mkdir()
    (dags / "airflow_dag.py").write_text((ROOT / "examples" / "airflow_dag.py").read_text())
    settings = {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "FEDBEAM_COMMAND": FEDBEAM,
        "FEDBEAM_RUN": str(folder),
        "FEDBEAM_GOAL": "12",
        "FEDBEAM_KEEP_UPLOADS": "1",
        "FEDBEAM_START": "2020-01-01T00:00Z",
    }

    def call(*arguments):
        how = {"env": os.environ | settings, "cwd": dags, "capture_output": True, "text": True}
        done = subprocess.run([python, *arguments], **how)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run_days(*days):
        said = call("-c", RUN_DAG, *map(str, days))
        print(said)
        return [line[8:] for line in said.splitlines() if line.startswith("OUTCOME ")]

    call("-m", "airflow", "db", "migrate")

    assert run_days(1, 1) == ["success"] * 2
    assert folder.children("rounds") == {"000000", "000001"}
    assert run_days(2, 1, 3) == ["success", "success", "failed run_round"]
    assert folder.children("rounds") == {"000000", "000001", "000002"}
    assert folder.children("uploads") == {"000002", "000003"}
    assert savepoint(folder) == expected
    settings["FEDBEAM_DEADLINE"] = "1s"
    assert run_days(3) == ["success"]
    assert "000003" in folder.children("rounds")
