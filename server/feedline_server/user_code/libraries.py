"""Tells libraries from the user's own code. Digests record a library's code by its name, and the user's by its text."""

import os
import re
import sys
import sysconfig
from functools import cache
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType

import feedline

_FOLDERS = [
    Path(sysconfig.get_path("stdlib")).resolve(),
    Path(feedline.__file__).resolve().parent,  # Feedline itself may be installed from a checkout.
    Path(__file__).resolve().parents[1],
]
_IMMUTABLE_TYPE = 1 << 8  # No class that is written in Python has this flag.

# Stored cache keys and stream states hold digests of these module names, so this table never changes. A star stands
# for the name in snake case. Any other name of Feedline's is recorded under its package alone.
_RECORDED_MODULES = {
    "feedline": {"_client": "connect"},
    "feedline_server": {
        "*": "BlockShuffle Pipeline",
        "errors": "PipelineError",
        "server": "Server serve",
        "selection": "Stack",
        "subsets": "Limit Split",
        "sampling.options": "Sampling",
        "batch_steps.*": "BatchMap OneHot",
        "batch_steps.mixing": "CutMix MixUp MixUpOrCutMix",
        "sources.*": "Generated ImageFolder Join LiveDataset Mix OnRequest Parquet Rows Zip",
        "sources.coco.source": "Coco",
        "sources.media.*": "AudioFolder VideoFolder",
        "sources.numpy_files": "Numpy",
        "sources.records.declared": "Feature",
        "sources.records.tfrecord": "TFRecord",
        "sources.records.webdataset": "WebDataset",
        "sources.text.*": "Csv Jsonl",
        "sources.tf_dataset": "TFDataset",
        "steps.*": "Cache Cast Categorical CenterCrop ColorJitter ConvertBoxes DecodeImage FieldOptions Filter "
        "GaussianBlur Letterbox Map Normalize NumpyMap RandomAffine RandomCrop RandomErasing RandomFlip "
        "RandomResizedCrop RandomRotation RandomSolarize Resize Standardize",
        "steps.grayscale": "Grayscale RandomGrayscale",
        "steps.rand_augment": "RandAugment TrivialAugmentWide",
        "steps.views": "View Views",
    },
}
_ADAPTERS = ("feedline.jax", "feedline.keras", "feedline.tensorflow", "feedline.torch")  # These are public modules.


@cache
def is_library_file(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith("<frozen")
    path = Path(os.path.realpath(file))  # `Path.resolve` calls `os.stat`, whose tracker calls this function.
    installed = not {"site-packages", "dist-packages"}.isdisjoint([*Path(file).parts, *path.parts])
    return installed or path.suffix in (".so", ".pyd") or any(map(path.is_relative_to, _FOLDERS))


def is_library_module(module: ModuleType) -> bool:
    contents = vars(module)  # `getattr` would make lazy modules import things.
    if place := contents.get("__file__") or next(iter(contents.get("__path__") or ()), None):
        return is_library_file(str(place))
    package, dot, _ = module.__name__.partition(".")
    if package in sys.stdlib_module_names or (dot and _names_a_library(package)):
        return True
    return type(module) is not ModuleType and is_library_class(type(module))


def is_library_class(cls: type) -> bool:
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return True
    # A class made by exec() claims to be of `builtins`, and one made by make_dataclass() of `types`.
    return cls.__module__ not in ("builtins", "types") and _names_a_library(str(cls.__module__))


def is_library_function(function: FunctionType) -> bool:
    return is_library_file(function.__code__.co_filename)


def library_name(value: object) -> str | None:
    """Returns the dotted name under which a library offers this very function, if one does."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or not _names_a_library(module):
        return None
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{stable_module(module, name)}.{name}" if found is value else None


def stable_module(module: str, qualname: str) -> str:
    """Returns the module name that digests record for a library's class or function.

    For Feedline's own names it does not depend on where they are defined, so moving a file changes no cache key.
    """
    if (package := module.partition(".")[0]) not in _RECORDED_MODULES or module.startswith(_ADAPTERS):
        return module
    name = qualname.partition(".")[0]
    recorded = (inner for inner, names in _RECORDED_MODULES[package].items() if name in names.split())
    file_name = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return ".".join([package, *islice(recorded, 1)]).replace("*", file_name)


def _names_a_library(name: str) -> bool:
    if name == "__main__":
        return False  # Notebooks and debuggers run the user's code under the name of their own launcher.
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    return isinstance(module, ModuleType) and is_library_module(module)
