"""A model run's client, made only of `safetensors` and `requests`. It needs no fedbeam.

    fedbeam serve RUN --goal 2
    python examples/plain_client.py http://localhost:8080 clinic-a 3

The arguments are the server, the client's name and a number of rounds. Any key goes in API_KEY.
"""

import os
import sys
from urllib.parse import quote

import requests
import safetensors.numpy


def train(weights):
    """Stands in for your own training: it moves every learned value halfway to 1."""
    trained = {n: w + (1 - w) / 2 if w.dtype.kind == "f" else w for n, w in weights.items()}
    return trained, 100


def main(server, name, rounds):
    http = requests.Session()
    if key := os.environ.get("API_KEY"):
        http.headers["Authorization"] = f"Bearer {key}"
    last, round_id, left = 0, None, int(rounds)
    while left:
        # The id is optional. With it, a round that `configure` starts again is sent again.
        model = http.get(f"{server}/v1/model", params={"after": last, "id": round_id}, timeout=60)
        model.raise_for_status()
        if model.status_code == 204:  # No later round has opened yet.
            continue
        last, round_id = int(model.headers["Fedbeam-Round"]), model.headers["Fedbeam-Round-Id"]
        weights, examples = train(safetensors.numpy.load(model.content))
        upload = safetensors.numpy.save(weights, {"num_examples": str(examples)})
        reply = http.put(f"{server}/v1/rounds/{last}/uploads/{quote(name)}", upload, timeout=600)
        print(reply.text)
        if reply.status_code != 409:  # With 409, the round went on without this client.
            reply.raise_for_status()
            left -= 1


if __name__ == "__main__":
    main(*sys.argv[1:])
