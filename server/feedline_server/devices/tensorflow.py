"""TensorFlow's share of the device."""

from feedline_server.devices.device import Device


def places_on(device: Device) -> list[str]:
    """The names for `tf.device` under which batch steps run, one for each GPU."""
    return ["/CPU:0"]
