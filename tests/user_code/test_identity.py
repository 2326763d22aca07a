import dataclasses
import datetime
import decimal
import functools
import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from feedline_server.core.errors import PipelineError
from feedline_server.user_code.identity import digest_of_input, identify, name_of

IMPORTS = "import abc, collections, dataclasses, enum, functools, pathlib, re, threading, typing, numpy as np\n"


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Runs a file in a folder of its own, beside some modules, and gives its `f`."""
    numbers = itertools.count()

    def define(source, **modules):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        for name, text in modules.items():
            (folder / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        (file := folder / "pipelines.py").write_text(IMPORTS + source)
        scope = {"__name__": "__main__" if int(folder.name) % 2 else "__feedline_pipelines__", "__file__": str(file)}
        exec(compile(file.read_text(), file, "exec"), scope)
        return scope["f"]

    yield define
    for name in ("own_tools", "own_sizes"):
        sys.modules.pop(name, None)


CODE = {
    "function": "def f(x):\n return x + @",
    "lambdas on a line": "a, f, b = lambda x: x, lambda x: x + @, lambda x: -x",
    "constant lambdas on a line": "a, f, b = lambda: 1, lambda: @, lambda: 2",
    "lambda in a lambda": "f = (lambda: lambda x: x + @)()",
    "helpers in a cycle": "def g(x): return f(x - @)\ndef f(x): return [g(y) for y in x]",
    "base class": "class A:\n def g(self): return @\nclass B(A):\n def h(self): return self.g()\nf = B().h",
    "property": "class A:\n @property\n def g(self): return @\n def __call__(self): return self.g\nf = A()",
    "class": "class f:\n @staticmethod\n def g(): return @",
    "decorated": "def d(g):\n @functools.wraps(g)\n def w(): return g()\n return w\n@d\ndef f(): return @",
    "decorator": "def d(g):\n @functools.wraps(g)\n def w(): return g() + @\n return w\n@d\ndef f(): return 0",
    "lru_cache": "@functools.lru_cache\ndef f(): return @",
    "library decorator": "import contextlib\n@contextlib.contextmanager\ndef f(): yield @",
    "set of functions": "S = {lambda: 0, lambda: @}\ndef f(): return S",
    "no source": 'exec(\'def f(x): return x in {"a", "b"} or (lambda: @)\')',
    "class without source": "s = {}\nexec('class A:\\n def g(self): return @', s)\nf = s['A']().g",
}
VALUES = {
    "global": "N = @\ndef f(): return N",
    "closure": "def make(n): return lambda: n\nf = make(@)",
    "default": "N = @\ndef f(n=N): return n",
    "keyword default": "N = @\ndef f(*, n=N): return n",
    "partial": "def g(n): return n\nf = functools.partial(g, n=@)",
    "attribute": "class A:\n def g(self): return self.n\na = A()\na.n = @\na.me = a\nf = a.g",
    "slot": "class A:\n __slots__ = ('n', 'm')\n def __call__(self): return self.n\nf = A()\nf.n = @",
    "class constant": "class A(abc.ABC):\n N = @\n def __call__(self): return self.N\nf = A()",
    "dataclass": "@dataclasses.dataclass\nclass A:\n n: int\nV = A(@)\ndef f(): return V",
    "dataclass default": "@dataclasses.dataclass(slots=True)\nclass A:\n n: int = @\ndef f(): return A()",
    "named tuple": "class A(typing.NamedTuple):\n n: int\nV = A(@)\ndef f(): return V",
    "enum": "class A(enum.Enum):\n X = @\ndef f(): return A.X",
    "containers": "V = {'a': [{'x', 'y', (@,)}, range(3), pathlib.Path('a'), re.compile('a')]}\ndef f(): return V",
    "array": "V = np.zeros((3000, 3)).T\nV[1, 1500] = @\ndef f(): return V",
    "long chain": "V = [@]\nfor _ in range(5000): V = [V]\ndef f(): return V",
    "built-in method": "f = {'a': @}.get",
    "function's attribute": "def f(): return f.n\nf.n = @",
}


def filled(source, number):
    return "".join(
        line if line.lstrip().startswith("@") else line.replace("@", str(number)) for line in source.splitlines(True)
    )


@pytest.mark.parametrize("case", [*CODE, *VALUES])
def test_only_a_change_that_matters_changes_the_identity(define, case):
    source = (CODE | VALUES)[case]
    first, other = (identify(define(filled(source, number))) for number in (1, 2))
    moved = identify(define(f"# A comment.\n\nUNUSED = 5\ndef unused(): pass\n{filled(source, 1)}  # Another.\n"))
    assert first == moved
    assert first.opaque == ()
    assert (first.text != other.text, first.values != other.values) == (case in CODE, case in VALUES)


REACHING = {
    "directly": "def g(self): return self.n",
    "method": "def g(self): return [*map(self.h, 'a')]\n def h(me, x): return me.n, me.g",
    "property": "def g(self): return self.h\n @property\n def h(self): return self.n",
    "cached property": "def g(self): return self.h\n @functools.cached_property\n def h(self): return self.n",
    "closure": "def g(self): return lambda: [self.n for _ in 'a']",
    "private": "def g(self): return self.__h()\n def __h(self): return self.n",
    "super": "def g(self): return super().g()",
    "super with arguments": "def g(self): return super(A, self).g()",
    "inherited": "pass",
}
ESCAPING = {
    "passed on": "def g(self): return print(self)",
    "alias": "def g(self):\n  me = self\n  return me.n",
    "getattr": "def g(self): return getattr(self, 'n')",
    "vars": "def g(self): return vars(self)",
    "locals": "def g(self): return locals()",
    "__dict__": "def g(self): return self.__dict__",
    "__getattr__": "def __getattr__(self, name): raise AttributeError(name)",
    "kept super": "def g(self):\n  base = super()\n  return base.g()",
    "in a helper": "def g(self): return self.h()\n def h(self): return self[0]",
    "decorated": "def g(self): return self.h()\n @functools.cache\n def h(self): return self.n",
    "star": "def g(*given): return given[0].n",
    "way back": "def g(self): return self.n, self.ring",
}


@pytest.mark.parametrize("case", [*REACHING, *ESCAPING])
@pytest.mark.parametrize("entry", ["a.g", "functools.partial(a.g)", "a"])
def test_of_an_object_counts_what_its_method_can_reach(define, case, entry):
    def of(n, files):
        return identify(
            define(
                "class Base:\n def g(self): return self.n\n def __call__(self): return self.g()\n"
                f"class A(Base):\n {(REACHING | ESCAPING)[case]}\n"
                f"a = A()\na.n, a.files, a.lock, a.ring = {n}, {files}, threading.Lock(), [a]\nf = {entry}"
            )
        )

    first = of(1, [1])
    assert first == of(1, [1]) != of(2, [1])
    assert (first != of(1, [1, 2]), bool(first.opaque)) == (case in ESCAPING,) * 2


def test_other_methods_count_only_if_they_make_what_cannot_be_described(define):
    def of(made, unused):
        methods = f"def __init__(self): self.n = {made}\n def g(self): return self.n\n def h(self): return {unused}"
        return identify(define(f"class A:\n {methods}\nf = A().g"))

    assert of("2", 1) == of("1 + 1", 2)
    assert of("iter([1])", 1) == of("iter([1])", 2) != of("iter([2])", 1)


def test_docstrings_and_formatting_change_nothing(define):
    plain = "class A:\n def g(self, x): return {'a': x+1}, __name__\nf = A().g"
    neat = 'class A:\n  "Doc."\n  def g(\n self, x,\n):\n    """Doc."""\n    return ({"a": x + 1}, __name__)\nf = A().g'
    assert identify(define(plain)) == identify(define(neat))


def test_a_lambda_does_not_depend_on_its_neighbours(define):
    assert identify(define("a, f = lambda x: 1, lambda x: x")) == identify(define("f = lambda x: x"))


def test_code_that_runs_counts_and_not_a_file_edited_since(define):
    old, new = define("def f(): return 1"), define("def f(): return 2")
    Path(old.__code__.co_filename).write_text(IMPORTS + "def f(): return 2")
    assert identify(old) != identify(new)


def test_of_the_users_other_modules_what_is_used_counts(define):
    def of(size, unused):
        tools = f"SIZE = {size}\nUNUSED = {unused}\ndef g(): return SIZE"
        return identify(define("import own_tools\ndef f(): return own_tools.g()", own_tools=tools))

    assert of(1, 1) == of(1, 2) != of(2, 1)


def test_a_module_imported_inside_the_function_counts_and_is_not_run(define):
    def of(sizes):
        source = "def f():\n import json\n from own_tools import g\n return g()"
        return identify(define(source, own_tools="import own_sizes\nraise SystemExit", own_sizes=sizes))

    assert of("N = 1") == of("N = 1  # One.") != of("N = 2")


def test_what_cannot_be_described_is_named(define):
    source = (
        "from os.path import join\nfrom numpy import sin, stack, float32\nLOCKS = [threading.Lock()]\n"
        "class A:\n def __init__(self): self.decoder = threading.Lock()\n"
        " def g(self): return self.decoder, LOCKS, np.pi, join, sin, stack, float32, threading.Thread\nf = A().g"
    )
    assert identify(define(source)) == identify(define(source))
    assert identify(define(source)).opaque == ("LOCKS[...]", "self.decoder")


def test_of_an_object_built_on_a_librarys_class_the_users_attributes_count(define):
    source = "class A(threading.Thread):\n def __call__(self): return self.n\nf = A()\nf.n = "
    assert identify(define(source + "1")) == identify(define(source + "1")) != identify(define(source + "2"))
    assert identify(define(source + "1")).opaque == ("self",)


@pytest.mark.parametrize(
    "source",
    [
        "@tf.function\ndef f(x): return x + NUMBER",
        "V = tf.constant([NUMBER])\nresize = tf.image.resize\ndef f(x): return resize(x, V)",
        "V = tf.io.FixedLenFeature([NUMBER], tf.int64)\ndef f(x): return V",
        "class A:\n @tf.function\n def g(self): return self.n\na = A()\na.n = NUMBER\nf = a.g\nf.keep = a",
    ],
)
def test_tensorflow_code_is_seen_through(define, source):
    source = "import tensorflow as tf\n" + source
    first, same, other = (identify(define(source.replace("NUMBER", number))) for number in "112")
    assert first == same != other
    assert first.opaque == ()


def test_tables_count_by_content(define):
    pytest.importorskip("pandas")
    source = "import pandas\nV = pandas.DataFrame({'a': [1, 2], 'b': ['x', %r]})\ndef f(): return V"
    first, same, other = (identify(define(source % text)) for text in "yyz")
    assert first == same != other
    assert first.opaque == ()


def test_processes_agree(tmp_path):
    (tmp_path / "script.py").write_text(
        IMPORTS + "import sys\nfrom feedline_server.user_code.identity import *\n"
        "class E(enum.Enum):\n A = 1\n B = 2\nV = {'a', 'b', 'c', E.A, E.B, frozenset('xyz')}, threading.Lock()\n"
        'exec(\'def g(x): return x in {"a", "b", "c"}\')\ndef f(): return V, g\n'
        "print(identify(f), digest_of_input(V[0]), 'tensorflow' in sys.modules)"
    )
    first, second = (
        subprocess.check_output([sys.executable, tmp_path / "script.py"], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
    assert first.endswith(b"False\n")


@dataclasses.dataclass
class Reader:
    size: object = 0

    def frames(self): ...

    def __call__(self): ...


def test_names_for_messages():
    functions = [filled, Reader().frames, lambda: 0, functools.partial(filled), Reader(), Reader]
    assert [*map(name_of, functions)] == ["filled", "Reader.frames", "<lambda>", "filled", "Reader", "Reader"]


def test_different_inputs_have_different_digests():
    def inputs():
        scalars = [1, 1.0, True, "1", b"1", None, "None", 0.0, -0.0, Path("1"), np.int64(1), np.int32(1), "\udc80"]
        containers = [(1,), [1], {1}, {1: 1}, ((1,),), (1, (2,)), ((1,), 2), ("a", "b"), ("a', 'b",), (), []]
        arrays = [np.ones(2), np.ones((2, 1)), np.array([1, "a"], object), np.ma.array([1.0, 1.0], mask=[0, 1])]
        others = [Reader(1), Reader(2), decimal.Decimal(1), datetime.date(2020, 1, 1), lambda: 1, lambda: 2, len]
        pickled = [np.random.default_rng(1), np.random.default_rng(2), Reader(np.random.default_rng(2))]
        values = [*scalars, *containers, *arrays, *others, *pickled]
        return [*values, *(("a.mp4", value) for value in values)]

    digests = [*map(digest_of_input, inputs())]
    assert digests == [*map(digest_of_input, inputs())]
    assert len(set(digests)) == len(digests)
    assert {len(digest) for digest in digests} == {16}


def test_an_input_that_cannot_be_told_from_another_is_refused():
    with pytest.raises(PipelineError, match=r"size is a lock, .*plain values"):
        digest_of_input(("a.mp4", Reader(threading.Lock())))
