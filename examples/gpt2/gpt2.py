"""Multiplies a sentence by a layer of GPT-2 with `wavesmith gemm`, and checks the product against NumPy.

    python gpt2.py run FOLDER         both of the steps below
    python gpt2.py save FOLDER        needs the network, and requirements.txt
    python gpt2.py multiply FOLDER    needs only NumPy, and the two files that `save` wrote

The product is the first thing that the model computes: the queries, keys and values of its first layer.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODEL = "openai-community/gpt2"
SENTENCE = "A kernel written in plain C++ runs on three different chips, and on none at all."
PROGRAM = Path(__file__).resolve().parent / "../../build/wavesmith"
EMBEDDINGS_FILE = "embeddings.npy"
WEIGHTS_FILE = "weights.npy"
LAYER_NORM_EPSILON = 1e-5
STATUS_WRONG = 1
STATUS_BAD_INPUT = 2
STATUS_NO_HUB = 3


def save(folder: Path, sentence: str) -> int:
    # Imported here, so that `multiply` runs without them.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from safetensors import safe_open
    from tokenizers import Tokenizer

    try:
        tokenizer_path = hf_hub_download(MODEL, "tokenizer.json")
        model_path = hf_hub_download(MODEL, "model.safetensors")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        print(f"cannot fetch {MODEL}: {error}", file=sys.stderr)
        return STATUS_NO_HUB

    tokens = Tokenizer.from_file(tokenizer_path).compile().encode(sentence).ids
    with safe_open(model_path, framework="numpy") as model:
        positions = model.get_tensor("wpe.weight")
        if not 1 <= len(tokens) <= len(positions):
            print(f"GPT-2 takes 1 to {len(positions)} tokens, not {len(tokens)}.", file=sys.stderr)
            return STATUS_BAD_INPUT
        x = model.get_tensor("wte.weight")[tokens] + positions[: len(tokens)]
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + LAYER_NORM_EPSILON)
        embeddings = x * model.get_tensor("h.0.ln_1.weight") + model.get_tensor("h.0.ln_1.bias")
        weights = model.get_tensor("h.0.attn.c_attn.weight")

    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / EMBEDDINGS_FILE, embeddings)
    np.save(folder / WEIGHTS_FILE, weights)
    print(f"saved embeddings {embeddings.shape} and weights {weights.shape} in {folder}", flush=True)
    return 0


def multiply(folder: Path, program: Path, device: str) -> int:
    inputs = [folder / EMBEDDINGS_FILE, folder / WEIGHTS_FILE]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "product.npy"
        status = subprocess.call([program, "gemm", *inputs, "-o", output, "--device", device, "--verify"])
        if status != 0:
            return status
        product = np.load(output)

    a, b = (np.load(path).astype(np.float64) for path in inputs)
    exact = a @ b
    error = np.abs(product - exact)
    # Rounding to bf16 moves each factor by up to 2^-8 of itself, and each f32 addition errs by up to 2^-23.
    bound = ((1 + 2**-8) ** 2 - 1 + a.shape[1] * 2**-23) * (np.abs(a) @ np.abs(b))
    outside = np.count_nonzero(~(error <= bound))
    verdict = f"{outside} elements are outside" if outside else "every element is within"
    print(f"against NumPy: {verdict} bf16's error", end="; ")
    print(f"relative error {np.linalg.norm(error) / np.linalg.norm(exact):.2e}")
    return STATUS_WRONG if outside else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["run", "save", "multiply"])
    parser.add_argument("folder", type=Path, help="where the .npy files are kept")
    parser.add_argument("--sentence", default=SENTENCE)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--program", type=Path, default=PROGRAM, help="default: the checkout's build/wavesmith"
    )
    arguments = parser.parse_args()

    if arguments.step != "save" and not arguments.program.is_file():
        parser.error(f"there is no {arguments.program}; run `make build`, or give --program")
    if arguments.step != "multiply":
        status = save(arguments.folder, arguments.sentence)
        if status != 0 or arguments.step == "save":
            return status
    return multiply(arguments.folder, arguments.program.resolve(), arguments.device)


if __name__ == "__main__":
    sys.exit(main())
