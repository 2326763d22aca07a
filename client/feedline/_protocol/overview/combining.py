# SHIM
from feedline._protocol.summaries import ACTIVE_SECONDS as ACTIVE_SECONDS
from feedline._protocol.summaries import MOST_BAD_SAMPLES as MOST_BAD_SAMPLES
from feedline._protocol.summaries import distinct_trainers as each_once  # noqa: F401
from feedline._protocol.summaries import latest_bad_samples as latest_bad  # noqa: F401
