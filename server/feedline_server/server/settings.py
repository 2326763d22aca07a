"""All settings of a server: the keywords of `serve`, and the flags of `feedline serve`."""

from dataclasses import dataclass, field, replace

from feedline_server.api.access import AccessSettings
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
