"""The subcommands of `benchmark.py`. Peers' environments import this package too, so it imports no submodule."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this once, on import
