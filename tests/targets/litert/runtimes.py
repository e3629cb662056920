"""Sessions for the three kernel libraries that run a .tflite file."""

import numpy as np
from tflite_micro import runtime

from quantizer.formats.tflite.session import LiteRtSession


class MicroSession(LiteRtSession):
    def load_interpreter(self, **options):
        self._micro = runtime.Interpreter.from_bytes(self._content, arena_size=2**26)

    def invoke(self, arrays):
        for index, array in enumerate(arrays):
            self._micro.set_input(array, index)
        self._micro.invoke()
        return [np.array(self._micro.get_output(index)) for index in range(len(self._outputs))]


RUNTIMES = {
    "xnnpack": LiteRtSession,
    "reference": lambda path: LiteRtSession(path, optimize=False),
    "micro": MicroSession,
}
