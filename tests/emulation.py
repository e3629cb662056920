"""Run the runtimes in a subprocess on an emulated processor, while the tests themselves run natively."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

from quantizer.formats.sessions import OnnxRuntimeSession, OpenVinoSession

SESSION_CLASSES = (OnnxRuntimeSession, OpenVinoSession)


def emulate_processor(processor):
    """Open and run every later session under `qemu-x86_64 -cpu <processor>`."""

    @functools.cache
    def start_worker():
        command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-m", "tests.emulation"]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parent.parent
        )

    def make_remote_method(method):
        def call_remote(self, *args, **kwargs):
            args = [arg.absolute() if isinstance(arg, Path) else arg for arg in args]
            pickle.dump((id(self), type(self), method, args, kwargs), start_worker().stdin)
            start_worker().stdin.flush()
            failure, result = pickle.load(start_worker().stdout)
            if failure:
                raise RuntimeError(failure)
            return result

        return call_remote

    for session_class in SESSION_CLASSES:
        for method in {"__init__", "run", "find_integer_layers", "list_optimized_nodes"} & vars(session_class).keys():
            setattr(session_class, method, make_remote_method(method))


def serve_requests():
    import torch

    torch.set_num_threads(1)
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keep a runtime's output out of the response stream
    sessions = {}
    while sys.stdin.buffer.peek(1):
        key, session_class, method, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            if method == "__init__":
                sessions[key] = object.__new__(session_class)
            response = (None, getattr(sessions[key], method)(*args, **kwargs))
        except Exception as error:
            response = (str(error) or repr(error), None)
        pickle.dump(response, responses)
        responses.flush()


if __name__ == "__main__":
    serve_requests()
