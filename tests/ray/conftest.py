from contextlib import closing
from importlib.util import find_spec

import pytest

from tests.ray.clusters import Cluster
from tests.requirements import require


@pytest.fixture(scope="package")
def cluster():
    """The nodes `head` and `second`, with two CPUs each."""
    require(find_spec("ray"), "needs Ray: pip install '.[ray]'")
    with closing(Cluster()) as cluster:
        cluster.start("head")
        cluster.start("second")
        yield cluster
