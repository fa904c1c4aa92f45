"""FedAvg on the digits as a tff.program, which evaluates each round and resumes after a kill.

python -m examples.program_digits runs/program --rounds 10
"""

import argparse
import asyncio
from pathlib import Path

import tensorflow_federated as tff

from examples import digits
from fedbeam import program

CLIENTS = 10


async def train(folder: Path, rounds: int) -> None:
    training, evaluation = digits.process(), tff.learning.algorithms.build_fed_eval(digits.model)
    fit = program.FederatedComputation(training.next, "train", preprocess=digits.preprocess)
    test = program.FederatedComputation(evaluation.next, "evaluate", preprocess=digits.preprocess)
    trainers = program.SimulatedDataSource(folder / "data" / "train").iterator()
    testers = program.SimulatedDataSource(folder / "data" / "test").iterator()

    saved = tff.program.FileProgramStateManager(str(folder / "program_state"))
    state, blank = training.initialize(), evaluation.initialize()
    loaded, done = await saved.load_latest((state, trainers))
    if loaded is not None:
        state, trainers = loaded
    for round in range(done + 1, rounds + 1):
        state, _ = fit(state, trainers.select(CLIENTS))
        model = evaluation.set_model_weights(blank, training.get_model_weights(state))
        _, metrics = test(model, testers.select(CLIENTS))
        accuracy = metrics["client_work"]["eval"]["current_round_metrics"]["accuracy"]
        await saved.save((state, trainers), version=round)
        print(f"Round {round}: held-out accuracy {await accuracy.get_value():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the data, the runs and the program's state")
    parser.add_argument("--rounds", type=int, default=10, help="the round to stop after")
    arguments = parser.parse_args()
    train_digits, test_digits = digits.split()
    digits.write_clients(arguments.folder / "data" / "train", train_digits)
    digits.write_clients(arguments.folder / "data" / "test", test_digits, CLIENTS)
    base = tff.backends.native.create_sync_local_cpp_execution_context()
    with program.FederatedContext("demo/digits", base_context=base, run=arguments.folder / "runs"):
        asyncio.run(train(arguments.folder, arguments.rounds))


if __name__ == "__main__":
    main()
