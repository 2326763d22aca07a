"""Each test runs the cases of one framework, in a process that has no other.

To run some by hand: KERAS_BACKEND=jax pytest tests/adapters/keras_cases.py
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapters.frameworks import HERE, WITHOUT_TENSORFLOW, python, require_packages, run_cases
from tests.processes import free_port

pytestmark = pytest.mark.heavy


def test_pytorch_and_its_libraries(target):
    """The cases that fork come first, since a process that has connected cannot fork."""
    require_packages("torch", "torchvision", "torchdata", "lightning", "accelerate", "transformers")
    run_cases(target, "torch_ranks", "accelerate", "transformers", "torch", "lightning")


def test_keras_on_pytorch(target):
    require_packages("torch")
    run_cases(target, "keras_ranks", "keras", KERAS_BACKEND="torch", **WITHOUT_TENSORFLOW)


def test_jax_and_keras_on_jax(target):
    require_packages("jax")
    run_cases(target, "jax", "keras", KERAS_BACKEND="jax", **WITHOUT_TENSORFLOW)


def test_tensorflow_and_keras_on_tensorflow(target):
    run_cases(target, "tensorflow", "keras", KERAS_BACKEND="tensorflow")


def check_in_two_processes(*command, **environment):
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda rank: python(*command, rank, **environment), range(2))
        assert all("All checks passed" in output for output in outputs)


def test_two_processes_of_jax_and_of_keras_distribution(target):
    require_packages("jax")
    check_in_two_processes(HERE / "jax_ranks.py", target, f"127.0.0.1:{free_port()}", **WITHOUT_TENSORFLOW)


def test_two_workers_of_tf_distribute(target):
    workers = (f"127.0.0.1:{free_port()}" for _ in range(2))
    check_in_two_processes(HERE / "tensorflow_ranks.py", target, *workers, KERAS_BACKEND="tensorflow")
