import json

import pytest

from tests.reporting.test_evaluate import CLIENTS, PLAN
from tests.simulation.records import write_clients
from tests.support import cloud
from tests.support.commands import fedbeam_command
from tests.support.corpus import snapshot


@pytest.mark.slow
@pytest.mark.parametrize("server", [cloud.fake_gcs, cloud.fake_s3])
def test_every_command_works_quietly_on_a_bucket(trained, tmp_path, server):
    data = write_clients(tmp_path, CLIENTS)
    with server() as store:
        run, out = store.folder("run"), store.folder("out")
        run.write_all(snapshot(trained))

        def output(*arguments):
            done = fedbeam_command(*arguments, *store.flags)
            assert (done.status, done.err) == (0, "")
            return done.out

        output("evaluate", run, "--plan", PLAN, "--data", data)
        status = json.loads(output("status", run, "--json"))
        assert (status["rounds"][-1]["late"], status["evaluations"][0]["accepted"]) == (1, 5)
        assert "compared 7 uploads" in output("status", run, "--round", 2, "--outliers")
        assert "9 tensors" in output("inspect", run / "uploads/000001/client-0.ckpt")
        output("report", run, "--out", out / "report.html")
        output("export", run, "--out", out / "model.npz", "--tensorboard", out / "events")
        assert {path.partition("/")[0] for path in out.list()} == {
            "report.html",
            "model.npz",
            "events",
        }
