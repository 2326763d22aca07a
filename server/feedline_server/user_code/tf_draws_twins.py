"""Builds the stateless twin of each of TensorFlow's stateful random ops, as nodes of a `FunctionDef`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_server.host.tensorflow import import_tensorflow
from feedline_server.user_code.tf_graphs import inputs_of

INT32, INT64, RESOURCE = 3, 9, 20
"""TensorFlow's numbers for these types. A key is two int32, since XLA compiles no other seed."""
_PHILOX = 1
_SPREAD = 0x61C88647  # Multiplying by this odd number spreads a small count over all the bits.


class Nodes:
    """Adds nodes to a function. Each method returns the name of a tensor."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._taken = {each.name for each in (*function.node_def, *function.signature.input_arg)}

    def free_name(self, stem: str) -> str:
        name = f"{stem}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def add(self, op: str, inputs: Sequence[str], output: str = "output", **attributes: Any) -> str:
        """Adds an op. An attribute is an `AttrValue`, or the number of a type."""
        node = self._function.node_def.add(name=self.free_name("draw"), op=op, input=inputs)
        for key, value in attributes.items():
            node.attr[key].CopyFrom(attribute(type=value) if isinstance(value, int) else value)
        return f"{node.name}:{output}:0"

    def constant(self, value: Any, dtype: Any = np.int32) -> str:
        tensor = import_tensorflow().make_tensor_proto(np.asarray(value, dtype))
        return self.add("Const", [], value=attribute(tensor=tensor), dtype=tensor.dtype)

    def cast(self, tensor: str, before: int, after: int) -> str:
        return tensor if before == after else self.add("Cast", [tensor], "y", SrcT=before, DstT=after)

    def xor(self, key: str, salt: str) -> str:
        """Derives a key from another. That is enough for independence, as each stateless op scrambles its seed."""
        return self.add("BitwiseXor", [key, salt], "z", T=INT32)

    def counted(self, key: str, count: str) -> str:
        """Derives a key from another and from an int32 scalar."""
        return self.xor(key, self.add("Mul", [count, self.constant(_SPREAD)], "z", T=INT32))

    def bits(self, key: str, count: int, dtype: int) -> str:
        """Draws `count` integers from the whole range of their type."""
        inputs = [self.constant([count]), key]
        return self.add("StatelessRandomUniformFullInt", inputs, dtype=dtype, T=INT32, Tseed=INT32)

    def shape(self, tensor: str, dtype: int) -> str:
        return self.add("Shape", [tensor], T=dtype, out_type=INT32)

    def part(self, shape: str, start: int, stop: int = 2**31 - 1) -> str:
        bounds = [self.constant([bound]) for bound in (start, stop, 1)]
        return self.add("StridedSlice", [shape, *bounds], T=INT32, Index=INT32)

    def product(self, shape: str, keep_dims: bool = False) -> str:
        return self.add("Prod", [shape, self.constant(0)], T=INT32, Tidx=INT32, keep_dims=attribute(b=keep_dims))

    def joined(self, first: str, second: str) -> str:
        return self.add("ConcatV2", [first, second, self.constant(0)], T=INT32, Tidx=INT32, N=attribute(i=2))


def attribute(**value: Any) -> Any:
    return import_tensorflow().compat.v1.AttrValue(**value)


@dataclass(frozen=True)
class Draw:
    """A stateful random node, and the key from which its twin draws."""

    nodes: Nodes
    node: Any
    key: str
    is_shared: bool
    """Whether other ops may have the same key."""

    @property
    def inputs(self) -> list[str]:
        """The node's inputs, without the variable and the algorithm that a generator's op takes first."""
        skipped = 1 if self.node.op == "StatefulStandardNormal" else 2 if self.node.op in GENERATOR_OPS else 0
        return inputs_of(self.node)[skipped:]

    def type(self, *names: str) -> int:
        """Returns the first of these type attributes that the node has, or the default from the op's definition."""
        defaults = {each.name: each.default_value for each in op_definition(self.node.op).attr}
        name = next(name for name in names if name in defaults)
        return int(self.node.attr.get(name, defaults[name]).type)

    def shape(self) -> str:
        return self.nodes.cast(self.inputs[0], self.type("shape_dtype", "S", "T"), INT32)

    def key_for(self, shape: str) -> str:
        """Returns the key for a draw of some shape. In TensorFlow, ops with one seed stay in step only if they draw
        equally many numbers."""
        return self.nodes.counted(self.key, self.nodes.product(shape)) if self.is_shared else self.key


def op_definition(op: str) -> Any:
    """Returns an op's `OpDef`, or None if TensorFlow has no such op. No public function gives it."""
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op)


def _filling(twin: str) -> Callable[[Draw], str]:
    """Makes the twin of an op that fills a shape, and whose other inputs are the distribution's bounds."""

    def build(draw: Draw) -> str:
        inputs = [shape := draw.shape(), draw.key_for(shape), *draw.inputs[1:]]
        return draw.nodes.add(twin, inputs, dtype=draw.type("dtype", "Tout"), T=INT32, Tseed=INT32)

    return build


def _gamma(draw: Draw) -> str:
    nodes, alpha, dtype = draw.nodes, draw.inputs[1], draw.type("T")
    shape = nodes.joined(draw.shape(), nodes.shape(alpha, dtype))  # Only the stateful op appends this itself.
    return nodes.add("StatelessRandomGammaV2", [shape, draw.key_for(shape), alpha], dtype=dtype, T=INT32, Tseed=INT32)


def _poisson(draw: Draw) -> str:
    nodes, rate, rate_type = draw.nodes, draw.inputs[1], draw.type("R")
    inputs = [shape := nodes.joined(draw.shape(), nodes.shape(rate, rate_type)), draw.key_for(shape), rate]
    return nodes.add("StatelessRandomPoisson", inputs, Rtype=rate_type, dtype=draw.type("dtype"), T=INT32, Tseed=INT32)


def _binomial(draw: Draw) -> str:
    inputs = [shape := draw.shape(), draw.key_for(shape), *draw.inputs[1:]]
    types: dict[str, Any] = {"T": draw.type("T"), "dtype": draw.type("dtype")}
    return draw.nodes.add("StatelessRandomBinomial", inputs, S=INT32, Tseed=INT32, **types)


def _parameterized_normal(draw: Draw) -> str:
    """The stateful op's parameters go with the first axis, and those of its twin with the last."""
    nodes, shape, dtype = draw.nodes, draw.shape(), draw.type("dtype")
    rows, row_size = nodes.part(shape, 0, 1), nodes.product(nodes.part(shape, 1), keep_dims=True)
    parameters = [nodes.add("BroadcastTo", [each, rows], T=dtype, Tidx=INT32) for each in draw.inputs[1:]]
    inputs = [nodes.joined(row_size, rows), draw.key_for(shape), *parameters]
    drawn = nodes.add("StatelessParameterizedTruncatedNormal", inputs, dtype=dtype, S=INT32, Tseed=INT32)
    turned = nodes.add("Transpose", [drawn, nodes.constant([1, 0])], "y", T=dtype, Tperm=INT32)
    return nodes.add("Reshape", [turned, shape], T=dtype, Tshape=INT32)


def _multinomial(draw: Draw) -> str:
    types: dict[str, Any] = {"T": draw.type("T"), "output_dtype": draw.type("output_dtype")}
    key = draw.key_for(draw.nodes.shape(draw.inputs[0], types["T"]))
    return draw.nodes.add("StatelessMultinomial", [*draw.inputs, key], Tseed=INT32, **types)


def _shuffle(draw: Draw) -> str:
    nodes, (value,), dtype = draw.nodes, draw.inputs, draw.type("T")
    seed = draw.key_for(nodes.part(nodes.shape(value, dtype), 0, 1))
    key = nodes.add("StatelessRandomGetKeyCounter", [seed], "key", Tseed=INT32)
    counter = key.replace(":key:", ":counter:")
    return nodes.add("StatelessShuffle", [value, key, counter, nodes.constant(_PHILOX)], T=dtype)


def _bounding_box(draw: Draw) -> str:
    kept = {key: value for key, value in draw.node.attr.items() if key[0] != "_" and key not in ("seed", "seed2")}
    inputs = draw.inputs
    if draw.node.op == "SampleDistortedBoundingBox":
        inputs.append(draw.nodes.constant(kept.pop("min_object_covered", attribute(f=0.1)).f, np.float32))
    return draw.nodes.add("StatelessSampleDistortedBoundingBox", [*inputs, draw.key], "begin", Tseed=INT32, **kept)


def _generator_state(draw: Draw) -> str:
    """A `tf.random.Generator` reads its counter and key with this op, and passes them to a stateless one."""
    count = draw.nodes.cast(draw.inputs[0], import_tensorflow().uint64.as_datatype_enum, INT32)
    return draw.nodes.bits(draw.nodes.counted(draw.key, count), 3, INT64)


_FILLING = {
    "RandomUniform": _filling("StatelessRandomUniform"),
    "RandomUniformInt": _filling("StatelessRandomUniformInt"),
    "RandomStandardNormal": _filling("StatelessRandomNormal"),
    "TruncatedNormal": _filling("StatelessTruncatedNormal"),
}
GENERATOR_OPS = {
    "RngReadAndSkip": _generator_state,
    "StatefulRandomBinomial": _binomial,
    "StatefulStandardNormal": _FILLING["RandomStandardNormal"],
    "StatefulStandardNormalV2": _FILLING["RandomStandardNormal"],
    "StatefulTruncatedNormal": _FILLING["TruncatedNormal"],
    "StatefulUniform": _FILLING["RandomUniform"],
    "StatefulUniformFullInt": _filling("StatelessRandomUniformFullInt"),
    "StatefulUniformInt": _FILLING["RandomUniformInt"],
}
"""The twins of the ops whose state is in the variable that is their first input."""
SEEDED_OPS = _FILLING | {
    "Multinomial": _multinomial,
    "NonDeterministicInts": GENERATOR_OPS["StatefulUniformFullInt"],
    "ParameterizedTruncatedNormal": _parameterized_normal,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "RandomShuffle": _shuffle,
    "SampleDistortedBoundingBox": _bounding_box,
    "SampleDistortedBoundingBoxV2": _bounding_box,
}
"""The twins of the ops whose state is in their kernel, which starts from the attributes `seed` and `seed2`."""


def pace_of(op: str) -> str:
    """Names the ops that use up random bits at the same rate as this one, and so stay in step with it."""
    return "filling" if op in _FILLING else op.removesuffix("V2")
