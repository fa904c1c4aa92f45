"""One round a day: run it at its goal or its deadline, replay it, and expire old data.

A DAG run's date fixes its round's number, so a retry or a backfill never advances the run twice.
The tasks only call the `fedbeam` command, which may live in an environment of its own.
"""

import datetime
import os
import shlex
import subprocess

from airflow.sdk import dag, task

FEDBEAM = os.environ.get("FEDBEAM_COMMAND", "fedbeam")
RUN = os.environ.get("FEDBEAM_RUN", "gs://bucket/task")
GOAL = int(os.environ.get("FEDBEAM_GOAL", "1000"))
DEADLINE = os.environ.get("FEDBEAM_DEADLINE", "20h")
KEEP_UPLOADS = int(os.environ.get("FEDBEAM_KEEP_UPLOADS", "30"))
BEAM_OPTIONS = shlex.split(os.environ.get("FEDBEAM_BEAM_OPTIONS", ""))

ROUND_1_DATE = datetime.datetime.fromisoformat(os.environ.get("FEDBEAM_START", "2027-01-01T00:00Z"))
PERIOD = datetime.timedelta(days=1)
NOT_READY = 75


def fedbeam(command: str, *arguments: str) -> bool:
    """Runs a command, and returns False if it is too early for it."""
    done = subprocess.run([FEDBEAM, command, RUN, *arguments], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    if done.returncode != NOT_READY:
        done.check_returncode()
    return done.returncode == 0


def round_of(logical_date: datetime.datetime | None) -> int:
    if logical_date is None:
        raise ValueError("This DAG run has no logical date, and so no round. Trigger it with one.")
    return int((logical_date - ROUND_1_DATE).total_seconds() // PERIOD.total_seconds()) + 1


@dag(
    schedule=PERIOD,
    start_date=ROUND_1_DATE,
    catchup=True,  # Rounds have no gaps, so no date may be skipped.
    max_active_runs=1,
    default_args={"retries": 2},
)
def fedbeam_rounds() -> None:
    @task.sensor(poke_interval=60, mode="reschedule")
    def run_round(logical_date: datetime.datetime | None = None) -> bool:
        when = (f"--goal={GOAL}", f"--deadline={DEADLINE}")
        return fedbeam("round", f"--round={round_of(logical_date)}", *when, *BEAM_OPTIONS)

    @task
    def replay(logical_date: datetime.datetime | None = None) -> None:
        fedbeam("replay", f"--rounds={round_of(logical_date)}", *BEAM_OPTIONS)

    @task
    def expire() -> None:
        fedbeam("expire", f"--keep-uploads={KEEP_UPLOADS}", "--yes")

    run_round() >> replay() >> expire()


fedbeam_rounds()
