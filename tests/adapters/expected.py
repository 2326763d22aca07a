"""What a plain stream gives, for the adapters to be compared with."""

import numpy as np


def batch_ids(client, name="rows", *, epoch=0, batch_size=4, **arguments):
    arguments = {"rank": 0, "world_size": 1} | arguments
    return ids_of(client.stream(name, batch_size=batch_size, first_epoch=epoch, **arguments))


def order(client, name="rows", **arguments):
    return joined(batch_ids(client, name, **arguments))


def ids_of(batches):
    """A list for each batch, without its fillers."""
    return [np.asarray(batch.ids)[np.asarray(batch.valid)].tolist() for batch in batches]


def joined(lists):
    return [value for values in lists for value in values]
