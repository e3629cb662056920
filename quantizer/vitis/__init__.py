"""The files and the API of Vitis AI's PyTorch quantizer. See docs/vitis.md."""

from quantizer.formats.xmodel.session import run_xmodel
from quantizer.vitis.api import Inspector, dump_xmodel, torch_quantizer
from quantizer.vitis.files.reading import read_files
from quantizer.vitis.files.writing import write_files

__all__ = ["Inspector", "dump_xmodel", "read_files", "run_xmodel", "torch_quantizer", "write_files"]
