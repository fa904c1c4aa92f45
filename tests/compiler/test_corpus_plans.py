"""Our plans for the corpus's FedAvg cases can stand in for the corpus's own."""

import pytest

import fedbeam
from fedbeam import checkpoints
from fedbeam.engine.plans import open_plan
from tests.compiler import learning, reference
from tests.support.corpus import CORPUS, read_tensors


@pytest.mark.parametrize(
    ("case", "phase", "process", "widths"),
    [
        ("fedavg_momentum-v1", "v1", learning.momentum, learning.WIDTHS),
        ("fedavg_momentum-v2", "v2", learning.momentum, learning.WIDTHS),
        ("fedavg_unweighted-both", "v1", learning.unweighted, learning.WIDTHS),
        ("fedavg_unweighted-both", "v2", learning.unweighted, learning.WIDTHS),
        ("fedavg_adam-v1", "v1", lambda: learning.adam((4, 2)), (4, 2)),
    ],
)
def test_our_plan_takes_the_corpus_updates(tmp_path, case, phase, process, widths):
    folder = CORPUS / case
    compiled = fedbeam.compile_plan(
        process, phase=phase, preprocess=learning.parser(widths), tflite=False
    )
    initial = (folder / "initial.ckpt").read_bytes()
    assert checkpoints.decode(compiled.checkpoint).keys() == checkpoints.decode(initial).keys()
    assert open_plan(compiled.plan.SerializeToString()).aggregation.graph_reason is None
    run = reference.start(tmp_path / "run", compiled._replace(checkpoint=initial))

    for number in (1, 2, 3):
        recorded = folder / f"round-{number}"
        client_init = run / "clients" / f"{number:06d}" / "client_init.ckpt"
        reference.assert_close(
            read_tensors(client_init), read_tensors(recorded / "client_init.ckpt")
        )
        result = fedbeam.run_round(run, number, recorded / "updates")
        reference.assert_close(
            reference.savepoint(result), read_tensors(recorded / "savepoint.ckpt")
        )
