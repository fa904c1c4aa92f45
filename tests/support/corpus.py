"""The cases in tests/data/corpus."""

import dataclasses
import json
import pathlib
import shutil

import numpy as np

import fedbeam
from fedbeam import checkpoints

CORPUS = pathlib.Path(__file__).parents[1] / "data" / "corpus"
NAMES = sorted(path.name for path in CORPUS.iterdir())


@dataclasses.dataclass(frozen=True)
class Case:
    name: str

    @property
    def folder(self):
        return CORPUS / self.name

    @property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text())

    def updates(self, round):
        """The case has three rounds, and later ones get their uploads again."""
        return self.folder / f"round-{(round - 1) % 3 + 1}" / "updates"

    def init(self, run, **overrides):
        flags = {flag[2:].replace("-", "_"): True for flag in self.facts["init_flags"]}
        files = {"plan": self.folder / "plan.pb", "checkpoint": self.folder / "initial.ckpt"}
        fedbeam.init_run(run, **{**files, "min_clients": 2, **flags, **overrides})
        return run

    def upload(self, run, round):
        """Copies the round's uploads into a local run."""
        # With noise a run's clip is not the corpus's, and only round 1's deltas are sure to fit it.
        updates = self.updates(1 if self.name.startswith("dp_noise-") else round)
        return shutil.copytree(updates, run / "uploads" / f"{round:06d}")

    def train(self, run, rounds=3, **overrides):
        self.init(run, **overrides)
        for round in range(1, rounds + 1):
            self.upload(run, round)
            fedbeam.run_round(run)
        return run

    def assert_close(self, got, want, skip=()):
        """Compares two mappings of tensors or metrics within the case's tolerance."""
        assert got.keys() == want.keys()
        tolerance = {key: self.facts["tolerance"][key] for key in ("atol", "rtol")}
        for name in want.keys() - set(skip):
            actual, expected = np.asarray(got[name]), np.asarray(want[name])
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, **tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=name)


def read_tensors(path):
    return checkpoints.decode(path.read_bytes())


def savepoint_path(run, round):
    return run / "rounds" / f"{round:06d}" / "savepoint.ckpt"


def snapshot(folder):
    """Every file below a folder, with its content."""
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
