"""Simulated clients send what the corpus's clients sent, from plans of another builder."""

import json

import pytest

import fedbeam
from tests.simulation.records import write_clients
from tests.support.corpus import NAMES, Case, read_tensors


@pytest.mark.parametrize("name", [n for n in NAMES if Case(n).facts["client_updates_reproducible"]])
def test_simulated_clients_reproduce_the_corpus(tmp_path, name):
    case = Case(name)
    run = case.init(tmp_path / "run")
    for number in (1, 2, 3):
        recorded = case.folder / f"round-{number}"
        clients = json.loads((recorded / "examples.json").read_text())
        if number > 1 and not case.facts["reproducible"]:
            # Our noise was another draw, so go on from the corpus's own savepoint.
            previous = case.folder / f"round-{number - 1}" / "savepoint.ckpt"
            run = case.init(tmp_path / f"run-{number}", checkpoint=previous)

        [result] = fedbeam.simulate(
            run, write_clients(tmp_path / str(number), clients), len(clients)
        )

        for client in clients:
            case.assert_close(
                read_tensors(run / "uploads" / f"{result.round:06d}" / f"{client}.ckpt"),
                read_tensors(case.updates(number) / f"{client}.ckpt"),
            )
