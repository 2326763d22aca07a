"""All settings of a server: the keywords of `serve`, and the flags of `feedline serve`."""

# ruff: noqa: RUF009 (`setting` makes a field)

import os
from dataclasses import dataclass, field, replace

from feedline_server.host.devices.choosing import most_processes
from feedline_server.host.limits import LimitSettings, ProcessPlan
from feedline_server.host.settings import SettingGroup, setting
from feedline_server.pipelines.opening import PipelineSettings


@dataclass(frozen=True)
class ListenSettings(SettingGroup):
    """Where a server listens."""

    host: str = setting(
        "127.0.0.1",
        "The address to listen on. Beyond loopback, it needs TLS with --token-file or --tls-client-ca, or --insecure.",
        "ADDRESS",
    )
    port: int = setting(0, "The gRPC port, to which trainers connect. 0 picks a free one.", least=0, bits=16)
    http_port: int = setting(
        0, "The port of the status page, /metrics, /healthz and /readyz. 0 picks a free one.", least=0, bits=16
    )


@dataclass(frozen=True)
class AccessSettings(SettingGroup):
    """Who may use a server."""

    token_file: str | os.PathLike[str] | None = setting(
        None,
        "Admit only callers that have a token from this file. Each line holds a token, and then the pipelines that "
        "the token is limited to, if any.",
        "FILE",
    )
    tls_cert: str | os.PathLike[str] | None = setting(
        None, "Turn TLS on, with the server's certificate and its chain from this file.", "PEM"
    )
    tls_key: str | os.PathLike[str] | None = setting(None, "The private key of --tls-cert.", "PEM")
    tls_client_ca: str | os.PathLike[str] | None = setting(
        None, "Admit only callers whose certificate an authority in this file has signed.", "PEM"
    )
    private_metrics: bool = setting(False, "Ask for a token or a certificate at /metrics too.")
    insecure: bool = setting(
        False, "Trust the network of --host: accept tokens without TLS or, without --token-file, serve anyone."
    )


@dataclass(frozen=True)
class ServerSettings(SettingGroup):
    listen: ListenSettings = field(default_factory=ListenSettings)
    access: AccessSettings = field(default_factory=AccessSettings)
    pipelines: PipelineSettings = field(default_factory=PipelineSettings)
    limits: LimitSettings = field(default_factory=LimitSettings)

    def plan_processes(self) -> ProcessPlan:
        """Unless their number is set, there are no more processes than the memory and the GPUs have room for."""
        compute = self.pipelines.compute
        plan = ProcessPlan.of(compute.thread_count, self.limits.processes)
        if self.limits.processes is not None:
            return plan
        on_device = most_processes(compute.gpu_memory) if compute.device == "gpu" else plan.processes
        return replace(plan, processes=min(plan.processes, on_device, self.limits.most_processes))
