"""The API of `pytorch_nndct.apis`, implemented with this library."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from quantizer.api import load
from quantizer.calibration.annotation import annotate_network
from quantizer.core.file_format import DeviceAssignment
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.errors import DataError, ExportError, FormatError, OptionError, summarize_error
from quantizer.formats.xmodel.session import XmodelSession
from quantizer.graph import build
from quantizer.graph.capture.copying import copy_model
from quantizer.graph.capture.programs import get_forward_parameters
from quantizer.graph.capture.tracing import silence_tracing
from quantizer.graph.examples import find_runnable_inputs, generate_shape_groups
from quantizer.graph.nodes import get_name
from quantizer.graph.pytree import unflatten
from quantizer.graph.signature import Call, Parameters
from quantizer.model import QuantizedModel
from quantizer.options import Options
from quantizer.pipeline.job import Job
from quantizer.resources.isolation import isolate_torch_state
from quantizer.targets.dpu import TARGET
from quantizer.targets.dpu.devices import find_device
from quantizer.targets.dpu.inspector import inspect_graph
from quantizer.util.extras import import_extra
from quantizer.util.files import replace_atomically
from quantizer.vitis.config import Config, read_config
from quantizer.vitis.files import formats
from quantizer.vitis.files.formats import QUANT_INFO, PathLike
from quantizer.vitis.files.naming import get_class_name
from quantizer.vitis.files.reading import read_files
from quantizer.vitis.files.writing import build_file_contents, write_files

RunFunction = Callable[..., Any]
_DEFAULT_DIRECTORY = "quantize_result"
_latest_quantizer: "weakref.ref[torch_quantizer] | None" = None  # the instance that `dump_xmodel` exports


class _QuantModel(nn.Module):
    """A stable handle for scripts: `model` is the recording float model at first, and then the quantized model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.last_call: Call | None = None  # an xmodel is written for its first sample
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.last_call = Call(args, kwargs).copy()
        with isolate_torch_state(seed=0):
            return self.model(*args, **kwargs)

    def train(self, mode: bool = True) -> "_QuantModel":
        self.training = False
        return self


class _PositionalModule(nn.Module):
    """Takes the network's input tensors by position."""

    def __init__(self, network: QuantizedNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, *tensors: Tensor) -> Any:
        return unflatten(self.network.signature.outputs, [x.contiguous() for x in self.network.run(tensors)])


class torch_quantizer:
    """Takes the arguments of Vitis AI's class of this name. `options` are the keywords of `quantize`."""

    def __init__(
        self,
        quant_mode: str,
        module: nn.Module,
        input_args: Any = None,
        input_kwargs: Mapping[str, Any] | None = None,
        state_dict_file: PathLike | None = None,
        output_dir: PathLike = _DEFAULT_DIRECTORY,
        bitwidth: int | None = None,
        mix_bit: bool = False,
        device: torch.device | str = "cuda",
        lstm: bool = False,
        app_deploy: str = "CV",
        qat_proc: bool = False,
        custom_quant_ops: Sequence[str] | None = None,
        quant_config_file: PathLike | None = None,
        target: str | None = None,
        dynamo: bool = False,
        **options: Any,
    ) -> None:
        _reject_if(quant_mode not in ("calib", "test"), f"quant_mode={quant_mode!r}", 'Use "calib" or "test".')
        bit_widths = (None, 8, 16) if lstm or app_deploy == "NLP" else (None, 8)
        _reject_if(bitwidth not in bit_widths, f"bitwidth={bitwidth!r}", "Pass weight_bits= for low-bit weights.")
        _reject_if(mix_bit, "mix_bit", "Pass overrides= to set the bit width of individual layers.")
        _reject_if(app_deploy not in ("CV", "NLP"), f"app_deploy={app_deploy!r}", 'Use "CV" or "NLP".')
        _reject_if(qat_proc, "qat_proc", "Quantization-aware training needs Vitis AI; try fast_finetune instead.")
        _reject_if(custom_quant_ops, "custom_quant_ops", "Remove it: unknown operations stay float and are reported.")
        _reject_if("checkpoint" in options, "checkpoint", "Call quantize() for a run that can resume.")
        self._dpu = find_device(target) if target else None
        options = {"activation_bits": bitwidth or 8, **options}
        global _latest_quantizer
        _latest_quantizer = weakref.ref(self)
        self._name, self._directory, self._mode = get_class_name(module), Path(output_dir), quant_mode
        self._saved_path = self._directory / f"{self._name}_int"
        self._float_model = _copy_with_weights(module, Path(state_dict_file)) if state_dict_file else module
        self._config = read_config(Path(quant_config_file)) if quant_config_file else Config()
        device = "cpu" if str(device).startswith("cuda") and not torch.cuda.is_available() else device
        resolved = Options.from_keywords({**self._config.options, **options, "target": "dpu", "device": device})
        self._device, self._converts_silu = torch.device(device), resolved.convert_silu_to_hswish
        self._job: Job | None = None
        if quant_mode == "test":
            args = () if input_args is None else input_args if isinstance(input_args, tuple | list) else (input_args,)
            self.quant_model = _QuantModel(self._load_result(Call(tuple(args), input_kwargs or {})).to(self._device))
            return
        with isolate_torch_state(resolved.seed):
            self._job = Job(self._float_model, resolved, may_add_floats=False)  # Vitis AI's files cannot hold them
        self.quant_model = _QuantModel(self._job.model)
        weakref.finalize(self.quant_model, self._job.close)

    @property
    def quantized(self) -> QuantizedModel:
        """The quantized model, with its report. In calib mode, reading this property ends the calibration."""
        self._end_calibration(finetune=False)
        if not isinstance(self.quant_model.model, QuantizedModel):
            raise DataError("This calibration has failed. Create a new torch_quantizer.")
        return self.quant_model.model

    def fast_finetune(self, run_fn: RunFunction, run_args: Sequence[Any]) -> None:
        """Record what `run_fn(*run_args)` runs and finetune. From then on `quant_model` is the quantized model."""
        if self._mode == "test":
            return
        _reject_if(self._job is None, "fast_finetune after calibration has ended", "Call it once, before any export.")
        run_fn(*run_args)
        self._end_calibration(finetune=True)

    def load_ft_param(self) -> None:
        """Do nothing: test mode has already loaded the finetuned parameters."""

    def export_quant_config(self) -> None:
        if self._mode == "test":
            return
        self.quantized.save(self._saved_path)
        try:
            build_file_contents(self.quantized, self._float_model)
        except ExportError as error:
            for name in (QUANT_INFO, formats.PARAMETERS, formats.BIAS_CORRECTIONS):  # stale files of an earlier run
                (self._directory / name).unlink(missing_ok=True)
            warnings.warn(f"Only {self._saved_path} was written, which our test mode reads. {error}", stacklevel=2)
        else:
            write_files(self.quantized, self._directory, self._float_model)

    def export_onnx_model(
        self,
        output_dir: PathLike = _DEFAULT_DIRECTORY,
        verbose: bool = False,
        dynamic_batch: bool = False,
        opset_version: int | None = None,
        native_onnx: bool = True,
        dump_layers: bool = False,
        check_model: bool = False,
        opt_graph: bool = False,
    ) -> None:
        """Write the ONNX file. The batch size is dynamic regardless of `dynamic_batch`."""
        _reject_if(not native_onnx, "native_onnx=False", "Remove it: the standard operators give the exact result.")
        dump_call = f"quantizer.reference.run({str(self._saved_path)!r}, x, dump=path)"
        _reject_if(dump_layers, "dump_layers", f"Call {dump_call}.")
        _reject_if(opt_graph, "opt_graph", "Remove it: graph optimization changes how ties are rounded.")
        opset = opset_version or self._config.opset
        file = Path(output_dir) / f"{self._name}_int.onnx"
        for path in self.quantized.export_onnx(file, opset_version=None if opset == -1 else opset):
            if check_model:
                import_extra("onnx", "onnx").checker.check_model(path, full_check=True)

    def export_program(self, output_dir: PathLike = _DEFAULT_DIRECTORY) -> ExportedProgram:
        """Write `<Model>_int.pt2`, which `torch.export.load` opens without this library.

        The example inputs that the file embeds are synthetic, so it holds no calibration sample.
        """
        if list(self.quantized.parts) != [""]:
            raise ExportError("A model that was quantized in parts cannot be saved as .pt2. Use export_onnx_model().")
        network, path = self.quantized.parts[""], Path(output_dir) / f"{self._name}_int.pt2"
        with isolate_torch_state(seed=0), silence_tracing():
            if (example := find_runnable_inputs(network, next(generate_shape_groups(network)))) is None:
                raise ExportError("The model cannot be saved as .pt2: it fails on synthetic inputs.")
            dynamic_shapes = (tuple(dict.fromkeys(dims, Dim.AUTO) for dims in network.dynamic_dims),)
            module = _PositionalModule(network)
            try:
                program = torch.export.export(module, tuple(example[0]), dynamic_shapes=dynamic_shapes)
            except Exception as error:
                cause = summarize_error(error)
                raise ExportError(f"The model cannot be saved as .pt2: torch.export failed with {cause}") from error
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds absolute source paths
            with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                torch.export.save(program, file)
        return program

    def export_torch_script(self, output_dir: PathLike = _DEFAULT_DIRECTORY, verbose: bool = False) -> NoReturn:
        raise ExportError("TorchScript is not supported. Call export_program(), which writes a .pt2 file.")

    def export_xmodel(
        self, output_dir: PathLike = _DEFAULT_DIRECTORY, deploy_check: bool = False, dynamic_batch: bool = False
    ) -> None:
        """Write the xmodel for one sample of the last call. `deploy_check` also dumps each layer's integers for it."""
        _reject_if(dynamic_batch, "dynamic_batch", "Remove it: AMD's compiler takes the batch size from the DPU.")
        network, call, shapes, sample = self.quantized.parts.get(""), self.quant_model.last_call, None, None
        if network and call:
            sample = [x[:1] if network.batch_independent else x for x in network.signature.bind_inputs(call)]
            shapes = {get_name(node): list(x.shape) for node, x in zip(network.inputs, sample, strict=True)}
        if deploy_check and sample is None:
            raise DataError("deploy_check needs a model that is one graph, and a sample: run quant_model on one first.")
        paths = self.quantized.export(Path(output_dir) / f"{self._name}_int.xmodel", shapes=shapes)
        if deploy_check and sample:
            directory = Path(output_dir) / "deploy_check_data_int" / self._name
            XmodelSession(paths[0]).dump_tensors([x.detach().float().cpu().numpy() for x in sample], directory)
        for path in paths if self._dpu else ():
            assignment = inspect_graph(XmodelSession(path).graph, self._dpu)  # type: ignore[arg-type]
            if assignment.cpu_operations:
                warnings.warn(f"{path.name} on {assignment}", stacklevel=2)

    def quantize(self, run_fn: RunFunction, run_args: Sequence[Any], ft_run_args: Sequence[Any] | None = None) -> None:
        if ft_run_args is not None:
            self.fast_finetune(run_fn, ft_run_args)
        run_fn(*run_args)
        self.export_quant_config()

    def test(self, run_fn: RunFunction, run_args: Sequence[Any]) -> Any:
        self._end_calibration(finetune=False)
        return run_fn(*run_args)

    def deploy(self, run_fn: RunFunction, run_args: Sequence[Any], fmt: str = "xmodel") -> None:
        exports = {"xmodel": self.export_xmodel, "onnx": self.export_onnx_model, "pt2": self.export_program}
        _reject_if(fmt not in exports, f"fmt={fmt!r}", 'Use "xmodel", "onnx" or "pt2".')
        self.test(run_fn, run_args)
        exports[fmt]()  # type: ignore[operator]

    def _end_calibration(self, finetune: bool) -> None:
        if (job := self._job) is None:
            return
        if not job.sample_count:
            raise DataError("quant_model has recorded no data. Run it, not the float model, on the calibration data.")
        if not finetune:
            job.options = replace(job.options, finetune=None)
        self._job, self.quant_model.model = None, nn.Module()
        with isolate_torch_state(job.options.seed), closing(job):
            quantized = job.finish()
        if not self._config.bias_correction:
            quantized.report.decisions.append("Biases were fitted in spite of include_bias_corr; param.pth holds them.")
        self.quant_model.model = quantized.to(self._device)

    def _load_result(self, call: Call) -> QuantizedModel:
        """Load the model that calib mode saved, unless the user or Vitis AI has since changed quant_info.json."""
        path = self._directory / QUANT_INFO
        if self._saved_path.is_dir():
            saved = load(self._saved_path, self._float_model)
            if not path.exists():
                return saved
            with suppress(ExportError):
                if formats.read_json(path) == build_file_contents(saved, self._float_model)[QUANT_INFO]:
                    return saved
        if not path.exists():
            raise FormatError(f"{self._directory} holds no result. Run calib mode and export_quant_config() first.")
        quant_info = formats.read_quant_info(path)
        # Without a config, a file with corrected biases is from a run with the defaults, which equalize.
        if self._config.options.get("equalize", quant_info.bias_corrected) and not quant_info.fast_finetuned:
            raise FormatError(
                f"The positions in {path} are for weights that Vitis AI equalized and did not save. Run calib mode "
                'again here or, if equalization was off, pass a quant_config_file with "include_cle": false.'
            )
        example: Any = call.args
        if call.kwargs:
            example = Parameters.from_parameters(get_forward_parameters(self._float_model)).name_arguments(call)
        _reject_if(not example, "Reading Vitis AI's files without input_args", "Pass an example input.")
        settings = {"bias_correction": self._config.bias_correction, "convert_silu_to_hswish": self._converts_silu}
        return read_files(self._directory, self._float_model, example, **settings)


class Inspector:
    """Predicts which operations of a model a DPU leaves to the CPU."""

    def __init__(self, name_or_fingerprint: str) -> None:
        self._name = find_device(name_or_fingerprint).name

    def inspect(
        self,
        module: nn.Module,
        input_args: Any,
        device: Any = None,
        output_dir: PathLike = _DEFAULT_DIRECTORY,
        verbose_level: int = 1,
        image_format: str | None = None,
        **options: Any,
    ) -> DeviceAssignment:
        """Report which operations would run on the CPU and why, and write the report to `inspect_<DPU>.txt`.

        `options` are the keywords of `quantize`. `image_format` is ignored: no image is written.
        """
        resolved = Options.from_keywords({**options, "target": TARGET.name})
        with isolate_torch_state(seed=0):
            annotation = annotate_network(build(module, input_args), TARGET, resolved)
            assignment = TARGET.inspect_device(annotation, self._name)
        with replace_atomically(Path(output_dir) / f"inspect_{self._name}.txt") as temporary_path:
            temporary_path.write_text(f"{assignment}\n", encoding="utf-8")
        if verbose_level:
            print(assignment)
        return assignment


def dump_xmodel(output_dir: PathLike = _DEFAULT_DIRECTORY, deploy_check: bool = False, lstm_app: bool = False) -> None:
    """Call `export_xmodel` on the most recent `torch_quantizer`."""
    if (quantizer := _latest_quantizer() if _latest_quantizer else None) is None:
        raise OptionError("dump_xmodel needs a torch_quantizer. Create one, and keep it in a variable.")
    quantizer.export_xmodel(output_dir, deploy_check)


def _reject_if(condition: Any, subject: str, remedy: str) -> None:
    if condition:
        raise OptionError(f"{subject} is not supported. {remedy}")


def _copy_with_weights(module: nn.Module, path: Path) -> nn.Module:
    model = copy_model(module)
    try:
        model.load_state_dict(formats.read_dict(path))
    except RuntimeError as error:
        raise FormatError(f"{path} does not match the model: {' '.join(str(error).split()):.400}") from error
    return model
