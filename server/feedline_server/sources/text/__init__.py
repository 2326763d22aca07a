"""Tables kept as text: CSV and JSON Lines."""

from feedline_server.sources.text.csv import Csv
from feedline_server.sources.text.jsonl import Jsonl

__all__ = ["Csv", "Jsonl"]
