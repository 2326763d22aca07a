"""The examples that train a network are killed within an epoch, and must end as if they had not been."""

import re
import shutil
import signal
import zipfile

import numpy as np
import pytest

from tests.adapters.frameworks import HERE, WITHOUT_TENSORFLOW, python, require_packages, torchrun
from tests.requirements import ROOT

pytestmark = pytest.mark.heavy

# An epoch has six steps. With the one at its end, that makes four saves an epoch.
OPTIONS = "--epochs", 3, "--batch-size", 4, "--save-every", 2


class Run:
    """One that was left to finish, and one that was killed after the fourth step of its second epoch."""

    def __init__(self, target, root, framework, save=6, **environment):
        self.example, self.environment = [ROOT / f"examples/train_{framework}.py", target], environment
        self.finished, self.killed = root / "finished", root / "killed"
        command = HERE / "killed.py", save, self.finished, self.killed, *self.example, *OPTIONS
        self.output = python(*command, status=-signal.SIGKILL, **environment)

    def resume(self, folder, *launcher):
        output = python(*launcher, *self.example, folder, *OPTIONS, **self.environment)
        assert re.findall(r"\d+ of \d+ right", output)[-1].endswith(" of 23 right")
        return output


def contents(path):
    """PyTorch and NumPy both save zip files, in which each array is a member."""
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist() if not name.endswith(("_id", ".pkl"))}


def test_pytorch_ends_with_the_same_bits_and_with_two_processes_almost(target, tmp_path):
    require_packages("torch")
    run = Run(target, tmp_path, "torch")
    shutil.copytree(run.killed, shared := tmp_path / "shared")
    assert re.findall(r"Epoch (\d)", run.resume(run.killed)) == ["1", "2"]
    finished, resumed = (contents(folder / "checkpoint.pt") for folder in (run.finished, run.killed))
    assert resumed == finished

    run.resume(shared, *torchrun(2))
    tensors = [name for name in finished if "/data/" in name]
    assert len(tensors) == 24  # Six of weights, and three of Adam's for each.
    for name in tensors:  # The gradients are summed in another order.
        ours, theirs = (np.frombuffer(run[name], "f4") for run in (contents(shared / "checkpoint.pt"), finished))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(("framework", "file"), [("jax", "checkpoint.npz"), ("keras", "backup.npz")])
def test_jax_and_keras_end_with_the_same_bits(target, tmp_path, framework, file):
    require_packages("jax", "torch")
    run = Run(target, tmp_path, framework, KERAS_BACKEND="torch", JAX_NUM_CPU_DEVICES="2", **WITHOUT_TENSORFLOW)
    assert any(
        b'"epoch": 1, "position": 8' in data.replace(b"\0", b"") for data in contents(run.killed / file).values()
    )
    run.resume(run.killed)
    assert contents(run.killed / file) == contents(run.finished / file)


def test_tensorflow_ends_with_the_same_bits(target, tmp_path):
    run = Run(target, tmp_path, "tensorflow", save=5)
    assert 'model_checkpoint_path: "ckpt-4"' in (run.killed / "checkpoint").read_text()
    run.resume(run.killed)
    finished, resumed = (folder / "ckpt-9.data-00000-of-00001" for folder in (run.finished, run.killed))
    assert resumed.read_bytes() == finished.read_bytes()
