"""Fine-tunes DistilGPT2 with LoRA, through PEFT: python examples/lora.py FOLDER

Each client holds the docstrings of one module of Python's library, and only the adapter travels.
FOLDER gets the run, and the trained adapter for `PeftModel.from_pretrained`. The base model is
350 MB, and is downloaded once.
"""

import functools
import importlib
import inspect
import sys
from pathlib import Path

import peft
import torch
import transformers

import fedbeam

BASE = "distilbert/distilgpt2"
CLIENTS, HELD_OUT = ["argparse", "logging", "tarfile", "threading"], "zipfile"
ROUNDS, STEPS, BATCH, TOKENS = 2, 3, 2, 48


@functools.cache
def load_model() -> peft.PeftModel:
    """Returns the base model with a new adapter. Each process loads it once."""
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True
    )
    return peft.get_peft_model(base, lora)


def with_adapter(weights: dict) -> peft.PeftModel:
    adapter = {name: torch.from_numpy(array) for name, array in weights.items()}
    peft.set_peft_model_state_dict(load_model(), adapter)
    return load_model()


@functools.cache
def passages(module: str) -> torch.Tensor:
    """Returns the docstrings of a module's methods, as rows of tokens."""
    classes = inspect.getmembers(importlib.import_module(module), inspect.isclass)
    methods = [
        each for _, kind in classes for each in vars(kind).values() if inspect.isfunction(each)
    ]
    text = "\n".join(f"def {each.__name__}: {each.__doc__}" for each in methods if each.__doc__)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    return torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, TOKENS, TOKENS)


def train(weights: dict, config: dict) -> tuple[dict, int, dict]:
    model, rows = with_adapter(weights).train(), passages(config["client"])
    torch.manual_seed(config["seed"])
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.003)
    for batch in rows[torch.randperm(len(rows))].split(BATCH)[:STEPS]:
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return peft.get_peft_model_state_dict(model), STEPS * BATCH, {"loss": loss}


@torch.no_grad()
def evaluate(weights: dict) -> dict:
    rows = passages(HELD_OUT)[:8]
    return {"loss": with_adapter(weights).eval()(rows, labels=rows).loss}


def main(folder: Path) -> None:
    run, adapter = folder / "run", folder / "adapter"
    torch.manual_seed(0)
    load_model().save_pretrained(adapter)
    fedbeam.init_run(run, model=adapter, min_clients=len(CLIENTS))
    fedbeam.simulate(run, train=train, population=CLIENTS, rounds=ROUNDS)
    for found in fedbeam.evaluate(run, function=evaluate, rounds="0-"):
        print(f"Round {found.round}: held-out loss {found.metrics['loss']:.4f}")
    fedbeam.export(run, adapter / "adapter_model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/lora"))
