import pathlib
import sys
import threading

import fedbeam
from tests.support.corpus import Case

PACKAGE = str(pathlib.Path(fedbeam.__file__).parent)


def test_a_small_round_enters_few_enough_files_to_read(tmp_path):
    case = Case("fedavg_momentum-v2")
    case.train(tmp_path, 1)
    entered = set()

    def note(frame, event, _):
        entered.add(frame.f_code.co_filename)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        fedbeam.run_round(tmp_path, 2, case.updates(2))
    finally:
        sys.setprofile(None)
        threading.setprofile(None)

    root = str(pathlib.Path(PACKAGE).parent)
    folders = tuple(f"{root}/{name}/" for name in ("fedbeam", "pipelines", "transforms"))
    ours = sorted(name.removeprefix(root) for name in entered if name.startswith(folders))
    assert 10 < len(ours) <= 32, " ".join(ours)
