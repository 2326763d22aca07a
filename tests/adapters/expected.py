"""What a plain stream gives, for the adapters to be compared with."""

import numpy as np

BAD_OF_100 = [5, 34, 35, 99]
"""The files of the pipelines "flawed" and "flawed_train" that cannot be decoded."""
READABLE = [number for number in range(100) if number not in BAD_OF_100]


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
