"""GPT-2 with its published weights, in NumPy and float32: the forward and every gradient.

python -m benchmarks.gpt2 [openai-community/gpt2, or a folder] [--fault h.5.mlp] [--peers]
"""

import argparse
import json
import resource
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import safetensors.torch
from huggingface_hub import snapshot_download

from examples import gpt
from scratchnet_conformance import Mismatch, check_op
from tests.deep_models import faulty_gpt

from .deep_peers import verdicts_of_peers

TOKENS = 64


def load(name):
    files = ["config.json", "model.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    config = json.loads((folder / files[0]).read_text())
    sizes = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
    model = gpt.GPT(*(config[size] for size in sizes))
    with safetensors.safe_open(folder / files[1], "pt") as stored:
        for key, parameter in model.named_parameters():
            weight = stored.get_tensor(key)
            parameter.data.copy_(weight.T if ".c_" in key and weight.dim() == 2 else weight)
    return model, config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--fault", help="a layer whose backward hands on 1%% too much")
    parser.add_argument("--peers", action="store_true", help="run the two usual checks instead")
    options = parser.parse_args()
    model, config = load(options.model)
    names = [name for name, _ in model.named_parameters()]

    def forward(ids, *parameters):
        return gpt.gpt(ids, dict(zip(names, parameters)), config["n_head"])

    def backward(upstream, from_logits):
        grads = from_logits(upstream)
        return [grads[name] for name in names]

    # The lowest ids are the commonest tokens.
    ids = np.random.default_rng(0).zipf(1.1, (1, TOKENS)) % config["vocab_size"]
    shapes, started = f"index[{config['vocab_size']}](n,t)", time.perf_counter()
    with faulty_gpt(options.fault, "backward", 0.01) if options.fault else nullcontext():
        if options.peers:
            print(verdicts_of_peers(model, ids, config["n_head"]))
            return
        try:
            print(
                check_op(
                    forward, backward, model, shapes=shapes, example={"ids": ids}, dtype="float32"
                )
            )
        except Mismatch as mismatch:
            print(mismatch)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{time.perf_counter() - started:.0f} s, {peak:.1f} GB at most")


if __name__ == "__main__":
    main()
