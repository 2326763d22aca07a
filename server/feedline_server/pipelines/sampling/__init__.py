"""Epochs in which some samples come more often than others: by class, by a field of weights, or by source."""
