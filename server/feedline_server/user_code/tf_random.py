"""The ops whose results differ from call to call, and what to use in their place."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from feedline_server.core.errors import PipelineError
from feedline_server.host.tensorflow import import_tensorflow

_FUNCTIONS = {
    "RandomUniform": "random.uniform",
    "RandomUniformInt": "random.uniform",
    "RandomStandardNormal": "random.normal",
    "TruncatedNormal": "random.truncated_normal",
    "ParameterizedTruncatedNormal": "random.parameterized_truncated_normal",
    "RandomGamma": "random.gamma",
    "RandomPoisson": "random.poisson",
    "RandomPoissonV2": "random.poisson",
    "Multinomial": "random.categorical",
    "RandomShuffle": "random.shuffle",
    "RandomCrop": "image.random_crop",
    "SampleDistortedBoundingBox": "image.sample_distorted_bounding_box",
    "SampleDistortedBoundingBoxV2": "image.sample_distorted_bounding_box",
}
_EXPERIMENTAL = {
    "random.shuffle": "tf.random.experimental.stateless_shuffle",
    "nn.dropout": "tf.nn.experimental.stateless_dropout",
}
_GENERATOR = re.compile(r"Rng(ReadAnd)?Skip|Stateful(?!PartitionedCall).*|NonDeterministicInts")
_SAMPLER = re.compile(r"(?!All).*CandidateSampler|(Shuffle|Random|Sampling).*Dataset.*")
# Keras's layers use the stateless ops, with a seed that they keep in a variable and advance.
_ASSIGNMENT = re.compile(r"Assign(Add|Sub)?VariableOp|ResourceScatter.*")
_ANY_STATELESS = "the tf.random.stateless_* and tf.image.stateless_random_* functions"


@dataclass(frozen=True)
class Draw:
    op: str
    function: str
    """What the user has called, as far as that can be told."""
    stateless: str

    def __str__(self) -> str:
        return f"{self.function} (the op {self.op})"

    def refusal(self, what: str, seed_place: str) -> PipelineError:
        return PipelineError(
            f"{what} uses {self}, so equal requests would give different bytes. Use {self.stateless} with "
            f"the function's {seed_place} argument, `seed`; or give the pipeline deterministic=False"
        )


def is_random(op: str) -> bool:
    return op in _FUNCTIONS or any(kind.fullmatch(op) for kind in (_GENERATOR, _SAMPLER, _ASSIGNMENT))


def draw_of(node: Any, callers: Iterable[str] = ()) -> Draw:
    """For a random node. `callers` are the names of the functions that were running when it was made."""
    if _GENERATOR.fullmatch(node.op):
        return Draw(node.op, "a tf.random.Generator", _ANY_STATELESS)
    if _ASSIGNMENT.fullmatch(node.op):
        return Draw(node.op, "a variable that changes, as in Keras's random layers", _ANY_STATELESS)
    if (function := _FUNCTIONS.get(node.op)) is None:
        return Draw(node.op, "a sampler", _ANY_STATELESS)
    # Many functions draw through tf.random.uniform, and some leave their name in the node's.
    for caller in [*callers, *node.name.split("/")]:
        name = re.sub(r"_v?\d+$", "", caller)
        if name == "dropout" or hasattr(import_tensorflow().image, f"stateless_{name}"):
            function = f"nn.{name}" if name == "dropout" else f"image.{name}"
            break
    return Draw(node.op, f"tf.{function}", _EXPERIMENTAL.get(function, f"tf.{function.replace('.', '.stateless_')}"))
