"""Answers a prompt with a Hugging Face model. `make demo-llm` runs this.

Python only downloads the model and turns text into token ids and back. llm_compile and llm do the rest: on a
GPU if there is one, and otherwise on the emulator of gfx950.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is the capital of France?"


def tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def fetch(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    tell(f"Fetching {model}")
    patterns = ["*.json", "*.jinja", "model*.safetensors"]
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {model} is not a folder, and cannot be fetched: {error}")


def choose_device(build: Path, name: str) -> tuple[str, str]:
    """Gives the device and its chip."""
    report = json.loads(subprocess.check_output([build / "wavesmith", "devices", "--json"]))
    if name == "auto":
        name = report["auto"].replace("sim:", "emu:")
    for device in report["devices"]:
        if device["name"] in (name, f"{name}:0") and device["target"]:
            return device["name"], device["target"]
    sys.exit(f"error: {name} is not available. `wavesmith devices` lists the devices.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to llm.")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--int4", action="store_true", help="round the weights to 4 bits")
    parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[2] / "build")
    options, for_llm = parser.parse_known_args(arguments)

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It needs no PyTorch to tokenise.
    from transformers import AutoTokenizer

    folder = fetch(options.model)
    device, chip = choose_device(options.build, options.device)
    programs = options.build / "examples" / "llm"
    with tempfile.TemporaryDirectory() as bundles:
        tell(f"Compiling for {chip}")
        rounding = ["--int4"] if options.int4 else []
        if subprocess.call([programs / "llm_compile", folder, "--target", chip, "-o", bundles, *rounding]):
            sys.exit(1)

        tokenizer = AutoTokenizer.from_pretrained(folder)
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": options.prompt}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        else:
            prompt = tokenizer.encode(options.prompt)
        is_emulated = device.startswith("emu:")
        command = [programs / ("llm_emulated" if is_emulated else "llm"), folder, bundles, "--device", device]
        command += ["--progress", "--ahead", "1"] if is_emulated else []
        tell(f"Running on {device}, with a prompt of {len(prompt)} tokens\n\n> {options.prompt}")
        with subprocess.Popen(
            [*command, *for_llm], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as llm:
            assert llm.stdin is not None
            assert llm.stdout is not None
            print(*prompt, file=llm.stdin)
            llm.stdin.close()
            tokens: list[int] = []
            shown = ""
            for line in llm.stdout:
                if is_emulated and not tokens:
                    tell("")  # It ends the line of progress.
                tokens.append(int(line.split()[1]))
                # A character may take several tokens.
                text = tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\N{REPLACEMENT CHARACTER}")
                print(text[len(shown) :], end="", flush=True)
                shown = text
        print()
        if llm.returncode != 0:
            sys.exit(1)


if __name__ == "__main__":
    main()
