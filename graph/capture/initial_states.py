"""Passes a recurrent module its initial zero state, so that one graph covers calls with and without a state."""

from torch import Tensor, nn

from quantizer.graph.signature import Call

_FORWARDS = {cls.forward for cls in (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)}


def add_initial_state(module: nn.Module, call: Call) -> Call:
    """Return `call` with the input and the state by position, if `module` is one of torch's recurrent modules."""
    if not isinstance(module, nn.RNNBase | nn.RNNCellBase) or type(module).forward not in _FORWARDS:
        return call
    arguments = dict(zip(("input", "hx"), call.args, strict=False)) | dict(call.kwargs)
    if not isinstance(x := arguments.get("input"), Tensor):  # a packed sequence
        return call
    if arguments.get("hx") is not None:
        return Call((x, tuple(arguments["hx"]) if isinstance(arguments["hx"], list) else arguments["hx"]), {})
    if isinstance(module, nn.RNNCellBase):
        leading, size = tuple(x.shape[:-1]), module.hidden_size
    else:
        batch = x.shape[int(not module.batch_first) :][: x.ndim - 2]
        leading, size = (module.num_layers * (1 + module.bidirectional), *batch), module.proj_size or module.hidden_size
    hidden, cell = x.new_zeros(*leading, size), x.new_zeros(*leading, module.hidden_size)
    return Call((x, (hidden, cell) if isinstance(module, nn.LSTM | nn.LSTMCell) else hidden), {})
