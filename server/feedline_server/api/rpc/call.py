"""One call that has been let in, and the pipelines that it can reach."""

import asyncio
from dataclasses import dataclass
from functools import partial

from feedline import StateMismatchError
from feedline._protocol.arguments import pipeline_name
from feedline.v1 import feedline_pb2 as pb
from feedline_server.api.access import OutOfScopeError, Scope
from feedline_server.api.rpc.admission import Admission, BusyError
from feedline_server.api.rpc.intake import Context
from feedline_server.api.rpc.pacing import Pacer
from feedline_server.core.errors import StorageError
from feedline_server.pipelines.compiled import CompiledPipeline
from feedline_server.pipelines.content import has_output
from feedline_server.server.editions.edition import Edition


@dataclass(frozen=True)
class Call:
    context: Context
    trainer: str
    scope: Scope
    edition: Edition
    admission: Admission
    pacer: Pacer

    def names(self) -> list[str]:
        return self.scope.among(self.edition.catalog.definitions)

    def name(self, asked: str, fingerprint: str = "") -> str:
        """Every way to a pipeline leads through here. Outside the scope, it stays unsaid whether one exists."""
        if asked and not self.scope.allows(asked):
            raise OutOfScopeError(f"the token is not for the pipeline {asked[:200]!r}")
        if asked and fingerprint and asked not in self.edition.catalog.definitions:
            raise StateMismatchError(f"it does not serve the pipeline {asked[:200]!r}")
        return pipeline_name(asked[:10_000] or None, self.names())

    def find(self, asked: str, fingerprint: str = "") -> CompiledPipeline:
        if (pipeline := self.edition.catalog.pipelines.get(name := self.name(asked, fingerprint))) is None:
            raise StorageError(f"the pipeline {name!r} has no samples yet, since its cache is being filled")
        if fingerprint and not has_output(pipeline.info, fingerprint):
            raise StateMismatchError(
                f"its pipeline {pipeline.name!r} has other samples, other steps or another image kernel than the "
                "stream began with"
            )
        return pipeline

    async def await_pipeline(self, asked: str, fingerprint: str, samples: int | None = None) -> CompiledPipeline:
        """Reports progress until the pipeline is whole; or until it has `samples`, for a stream that reads along."""
        name = self.name(asked, fingerprint)
        while (warming := self.edition.warmer.warming(name)) is not None:
            if warming.error:
                raise StorageError(f"the server cannot serve {name!r}: {warming.error}")
            early = self.edition.catalog.pipelines.get(name)
            if (
                early
                and samples
                and fingerprint == early.info.early_output_fingerprint
                and len(early.reader) >= samples
            ):
                return early
            # A cache may take hours, and nothing has been done for this call yet.
            self.admission.check_open()
            if self.edition.is_retired:
                raise BusyError("reloaded", "the server has reloaded its pipelines")
            progress = pb.Progress(work_done=warming.work_done, stage="warm", key=warming.key)
            report = partial(self.context.write, pb.Chunk(progress=progress).SerializeToString())
            await self.pacer.wait(asyncio.Future(), report)
        return self.find(name, fingerprint)
