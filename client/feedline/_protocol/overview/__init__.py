"""What the status page and `feedline top` show: from the status of one server or of many, to figures and a verdict."""

from feedline._protocol.overview.combining import overview_of
from feedline._protocol.overview.model import Overview

__all__ = ["Overview", "overview_of"]
