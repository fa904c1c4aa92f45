"""Trains a PyTorch CNN with batch norm on handwritten digits: python examples/pytorch_cnn.py RUN

Each of 20 clients has only some kinds of digit. The same functions work on the command line, as
in `fedbeam simulate RUN --train examples/pytorch_cnn.py:train --population 20`.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import fedbeam

CLIENTS = 20


def make_net() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(128, 10))


def load_net(weights: dict) -> nn.Module:
    net = make_net()
    net.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return net


def deal_digits() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Returns each client's images and labels, and a fifth of them all under "held out"."""
    digits, random = load_digits(), torch.Generator().manual_seed(0)
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=random)
    held_out, rest = order[: len(order) // 5], order[len(order) // 5 :]
    roughly_sorted = rest[torch.argsort(labels[rest] + torch.randn(len(rest), generator=random))]
    shares = {str(n): share for n, share in enumerate(roughly_sorted.chunk(CLIENTS))}
    shares["held out"] = held_out
    return {name: (images[share], labels[share]) for name, share in shares.items()}


DATA = deal_digits()


def train(weights: dict, config: dict) -> tuple[dict, int, dict]:
    torch.manual_seed(config["seed"])
    net, (images, labels) = load_net(weights), DATA[config["client"]]
    optimizer, losses = torch.optim.SGD(net.parameters(), lr=config["rate"]), []
    for batch in torch.randperm(len(labels)).chunk(4):
        loss = nn.functional.cross_entropy(net(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return net.state_dict(), len(labels), {"loss": sum(losses) / len(losses)}


@torch.no_grad()
def evaluate(weights: dict) -> dict:
    images, labels = DATA["held out"]
    return {"accuracy": (load_net(weights).eval()(images).argmax(1) == labels).float().mean()}


def main(run: str) -> None:
    torch.manual_seed(0)
    model = make_net().state_dict()
    fedbeam.init_run(run, model=model, min_clients=10, momentum=0.7, client_config={"rate": 0.05})
    fedbeam.simulate(
        run,
        train=train,
        population=CLIENTS,
        rounds=20,
        evaluate=evaluate,
        evaluate_every=5,
        on_evaluation=lambda found: print(f"Round {found.round}: {found.metrics['accuracy']:.1%}"),
    )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/cnn")
