"""Run each directory under the given one with the class that its `call.json` names, and save the results beside it.

optimum requires an older transformers than the tests use, so this runs in another environment, without quantizer.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from optimum import onnxruntime
from sentence_transformers import SentenceTransformer


def run_directory(directory, call):
    if call["class"] == "SentenceTransformer":
        model = SentenceTransformer(str(directory), backend="onnx", model_kwargs={"provider": "CPUExecutionProvider"})
        return model.encode(call["sentences"])
    model = getattr(onnxruntime, call["class"]).from_pretrained(directory)
    inputs = {name: torch.tensor(values) for name, values in call["inputs"].items()}
    return model.generate(**inputs, **call["generate"]) if "generate" in call else model(**inputs)[0]


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*/call.json"):
        np.save(path.with_name("result.npy"), run_directory(path.parent, json.loads(path.read_text())))
