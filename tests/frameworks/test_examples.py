"""The examples that use PyTorch, run as a user would."""

import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import fedbeam
from examples import lora
from tests.support.pages import ROOT


def run_example(name, folder):
    command = [sys.executable, ROOT / "examples" / name, folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_cnn_with_batch_norm_learns_and_replays(tmp_path):
    said = run_example("pytorch_cnn.py", tmp_path)

    assert float(re.findall(r"([\d.]+)%", said)[-1]) > 90
    weights = fedbeam.load_weights(tmp_path)
    assert weights["1.running_mean"].any() and (weights["1.running_var"] > 0).all()
    assert weights["1.num_batches_tracked"] == 0
    assert fedbeam.replay(tmp_path).ok


def test_lora_lowers_the_held_out_loss_and_peft_loads_the_export(tmp_path):
    said = run_example("lora.py", tmp_path)

    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", said))
    assert last < first - 0.1
    base = transformers.AutoModelForCausalLM.from_pretrained(lora.BASE)
    trained = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    rows = lora.passages(lora.HELD_OUT)[:8]
    with torch.no_grad():
        assert trained(rows, labels=rows).loss.item() == pytest.approx(last, abs=1e-3)
