"""Finds the commonest words over a few thousand made-up devices, with privacy.

    fedbeam compile examples/words.toml --out build/words
    python examples/words.py build/words runs/words
    fedbeam status runs/words

Each device also types a word of its own, as it might a password. None of those is released.
"""

import argparse
import collections
import pathlib
import random

import fedbeam

WORDS = """
the be to of and a in that have it for not on with he as you do at this but his by from they we
say her she or an will my one all would there their what so up out if about who get which
""".split()  # noqa: SIM905


def report(device: int) -> str:
    """Returns what a device uploads. Any client that can write CSV can take part."""
    weights = [1 / rank for rank in range(1, len(WORDS) + 1)]
    typed = [*random.Random(device).choices(WORDS, weights, k=12), f"secret{device}"]
    return "word,count\n" + "".join(f"{w},{n}\n" for w, n in collections.Counter(typed).items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plan", type=pathlib.Path, help="the folder that `fedbeam compile` wrote")
    parser.add_argument("run", type=pathlib.Path, help="a new folder for the run")
    parser.add_argument("--devices", type=int, default=3000)
    arguments = parser.parse_args()
    plan, run = arguments.plan, arguments.run

    fedbeam.init_run(run, plan=plan / "plan.pb", checkpoint=plan / "initial.ckpt", min_clients=100)
    uploads = run / "uploads" / "000001"
    uploads.mkdir(parents=True, exist_ok=True)
    for device in range(arguments.devices):
        (uploads / f"device-{device}.csv").write_text(report(device))
    accepted = fedbeam.run_round(run).accepted

    result = fedbeam.load_result(run)
    top = sorted(zip(result["count"], result["word"], strict=True), reverse=True)[:5]
    print(f"{accepted:,} devices, {len(result['word'])} words released. The commonest:")
    print(", ".join(f"{word.decode()} ({count:,})" for count, word in top))


if __name__ == "__main__":
    try:
        main()
    except fedbeam.FedbeamError as error:
        raise SystemExit(error) from None
