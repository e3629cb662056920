"""The op table: one definition per operation. An operation without one runs in float, and is reported."""

from quantizer.graph.ops.activations import *
from quantizer.graph.ops.arithmetic import *
from quantizer.graph.ops.definition import *
from quantizer.graph.ops.dynamic import *
from quantizer.graph.ops.layout import *
from quantizer.graph.ops.lookup import *
from quantizer.graph.ops.pools import *
from quantizer.graph.ops.recurrent import *
from quantizer.graph.ops.selection import *
from quantizer.graph.ops.tables import *
