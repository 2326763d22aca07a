import pydantic
import pytest

import feedline_server as fs
from feedline_server.core.definition import explain


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0,), {}, "Limit.count: expected greater than or equal to 1, not 0"),
        ((), {"count": 0}, "Limit.count: expected greater than or equal to 1, not 0"),
        ((1,), {"count": 2}, "Limit.count: Got multiple values"),
        ((1, 2), {}, "Limit[1]: Unexpected positional argument"),
    ],
)
def test_a_wrong_argument_is_named_however_it_was_passed(arguments, options, message):
    with pytest.raises(pydantic.ValidationError) as caught:
        fs.Limit(*arguments, **options)
    assert explain(caught.value, "Limit").startswith(message)
