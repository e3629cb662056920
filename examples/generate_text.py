"""Generate text from a quantized language model, with ONNX Runtime and a tokenizer alone.

    quantize(model, batches_of_token_ids).save_pretrained("out")
    tokenizer.save_pretrained("out")

python examples/generate_text.py out "The capital of France is"
"""

import argparse
import json
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def generate_tokens(path: Path, prompt: list[int], max_token_count: int, stop_ids: Collection[int]) -> Iterator[int]:
    """Decode greedily. The first run takes the prompt and an empty cache, and each later run takes one token."""
    session = onnxruntime.InferenceSession(path)
    shapes = {x.name: x.shape for x in session.get_inputs()}
    sizes = {name: [size if isinstance(size, int) else 0 for size in shape] for name, shape in shapes.items()}
    past = {name: np.zeros((1, *sizes[name][1:]), np.float32) for name in shapes if name.startswith("past_")}
    input_ids = prompt
    for length in range(len(prompt), len(prompt) + max_token_count):
        inputs = {"input_ids": [input_ids], "attention_mask": [[1] * length]}
        inputs["position_ids"] = [list(range(length - len(input_ids), length))]
        logits, *present = session.run(None, past | {x: np.array(inputs[x]) for x in inputs if x in shapes})
        if (token := int(logits[0, -1].argmax())) in stop_ids:
            return
        yield token
        input_ids, past = [token], dict(zip(past, present, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="as it was given to save_pretrained")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="the maximum number of new tokens")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(arguments.directory / "tokenizer.json"))
    settings = json.loads((arguments.directory / "generation_config.json").read_text())
    prompt, stop_ids = tokenizer.encode(arguments.prompt).ids, np.ravel(settings.get("eos_token_id", [])).tolist()
    tokens = generate_tokens(arguments.directory / "model.onnx", prompt, arguments.tokens, stop_ids)
    print(tokenizer.decode([*prompt, *tokens]))


if __name__ == "__main__":
    main()
