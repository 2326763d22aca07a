"""What the status page and `feedline top` show: from the status of one server or of many, to figures and a verdict."""

from feedline._overview.combining import overview_of
from feedline._overview.model import Overview

__all__ = ["Overview", "overview_of"]
