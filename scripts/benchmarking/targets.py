"""Measure image classifiers on particular targets and bit widths. All tables need --images.

runtimes  exported files in the runtime of --target, beside float and onnxruntime.quantization's file
xmodels   whole networks as xmodels, executed from their bytes and inspected; needs Debian's libxir-utils
silu      EfficientNet-B0 on the DPU, with SiLU and with hardswish
w4a4      4-bit weights and activations
"""

from argparse import ArgumentParser, Namespace

from benchmarking.results import Table
from benchmarking.selection import add_selection, run_experiments

_QDROP_DROPS = {"ResNet-18": "1.9", "MobileNetV2": "4.7"}  # published by QDrop's authors, in points of top-1

TABLES = [
    Table(
        "runtimes",
        keys="model target",
        labels={"Model": "{model}", "Target": "`{target}`"},
        columns={
            "Integer layers": "{integer_layers} of {layers}",
            "Simulated KL": "{simulated_kl:.4f}",
            "Runtime KL": "{kl:.4f}",
            "Latency, ms": "{milliseconds:.2f}",
            "Float, ms": "{float_milliseconds:.2f}",
            "`onnxruntime.quantization`, ms": "{peer_milliseconds:.2f}",
            "Export s": "{export_seconds:.2f}",
        },
        experiment="targets:measure_runtimes",
    ),
    Table(
        "xmodels",
        columns={
            "Export, CPU s": "{export_seconds:.1f}",
            "XIR loads it": lambda row: "yes" if row["is_loaded_by_xir"] else "no",
            "Equals the simulation": lambda row: "bit for bit" if row["is_exact"] else f"to {row['difference']:.0e}",
            "DPU subgraphs": "{partitions}",
            "CPU operations": "{cpu_operations}",
        },
        experiment="targets:measure_xmodels",
    ),
    Table(
        "silu",
        keys="variant",
        labels={"EfficientNet-B0": "{variant}"},
        columns={"KL": "{kl:#.3g}", "Top-1 (float)": "{top1:.1f} ({float_top1:.1f})"},
        experiment="targets:measure_silu_conversion",
    ),
    Table(
        "w4a4",
        keys="model finetune",
        labels={"Model": "{model}", "`finetune`": '`"{finetune}"`'},
        columns={
            "KL": "{kl:.3f}",
            "Top-1 (float)": "{top1:.1f} ({float_top1:.1f})",
            "Drop": lambda row: f"{row['float_top1'] - row['top1']:.1f}",
            "QDrop's published drop": lambda row: _QDROP_DROPS[row["model"]],
        },
        experiment="targets:measure_w4a4",
    ),
]


def add_arguments(parser: ArgumentParser) -> None:
    add_selection(parser, TABLES, "images")
    choices = ("onnxruntime", "openvino", "tensorrt", "dpu")
    parser.add_argument("--target", choices=choices, default="openvino", help="for runtimes (default: %(default)s)")


def run(arguments: Namespace) -> None:
    run_experiments(TABLES, arguments)
