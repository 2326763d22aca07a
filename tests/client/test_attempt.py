"""The error of a call that makes no progress."""

from unittest import mock

import pytest

from feedline._transport.attempt import Attempt
from feedline.v1 import feedline_pb2 as pb

HUNG = pb.Progress(work_done=6, stage="decode", key="rows:13", step="NumpyMap(stuck)")


@pytest.mark.parametrize(
    ("later", "ending"),
    [
        ([pb.Progress(work_done=0, stage="decode")], "on 'rows:13': NumpyMap(stuck) has not returned"),
        ([pb.Progress(work_done=6, stage="queue")], "on 'rows:13': NumpyMap(stuck) has not returned"),
        ([pb.Progress(work_done=6, stage="read", key="a.jpg")], "in stage \"read\" on 'a.jpg'"),
        ([pb.Progress(work_done=7, stage="queue")], 'in stage "queue"'),
        ([[], pb.Progress(work_done=0, stage="queue")], 'in stage "queue"'),
    ],
)
def test_a_step_that_hangs_is_named_until_the_server_has_come_further(later, ending):
    attempt, call = Attempt(mock.Mock(), mock.Mock()), mock.MagicMock()
    call.__iter__.return_value = [HUNG, *later]
    list(attempt.receive(call, mock.Mock(feed=lambda event: event)))
    assert str(attempt.stalled(1000)).endswith(ending)
