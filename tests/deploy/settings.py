"""The server's flags and defaults, with which the deployment files have to agree."""

from feedline_server.commands import serve

FLAGS = {parameter.envvar: parameter for parameter in serve.params if parameter.envvar}
DRAIN_SECONDS = FLAGS["FEEDLINE_DRAIN_SECONDS"].default
PORTS = [FLAGS["FEEDLINE_PORT"].default, FLAGS["FEEDLINE_HTTP_PORT"].default]


def unknown_flags(variables):
    """The variables that stand for no flag, which a server would silently ignore."""
    return [name for name in variables if name.startswith("FEEDLINE_") and name not in FLAGS]
