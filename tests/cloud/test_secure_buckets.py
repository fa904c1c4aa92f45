"""Secure aggregation with the run in a bucket."""

import fedbeam
from tests.secure.devices import play
from tests.secure.runs import Counting
from tests.serving.servers import serving


def test_cohorts_are_stored_replayed_and_expired_in_a_bucket(store, name):
    run = Counting(store.folder(name))
    with serving(run.folder, 4, cohort_size=2, step_timeout=600) as server:
        play(run.devices(server, [1, 2, 30, 40]))

        assert run.totals(server.next_round()) == (73, 4)
    assert [each.status for each in fedbeam.replay(run.folder).rounds] == ["same"]
    assert sum("/cohort-" in path for path in run.folder.list()) == 4
    fedbeam.expire(run.folder, keep_uploads=0, yes=True)
    assert not any("/cohort-" in path for path in run.folder.list())
