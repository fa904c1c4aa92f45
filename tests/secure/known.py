"""Known answers, which the secure aggregation library of Federated Compute gave."""

import json
import pathlib

KNOWN = json.loads((pathlib.Path(__file__).parents[1] / "data/secure-aggregation.json").read_text())
