"""Puts the digest of a source's image files into what trainers are told of a pipeline."""

from dataclasses import replace

from feedline import PipelineInfo
from feedline_server.core.fingerprint import PICTURES
from feedline_server.sources import Reader


def with_content(info: PipelineInfo, reader: Reader) -> PipelineInfo:
    """It ends the output fingerprints, so whatever compares those tells two sets of pictures apart."""
    if not (content := reader.fingerprint.get(PICTURES)):
        return info
    output, early = (each and f"{each}-{content}" for each in (info.output_fingerprint, info.early_output_fingerprint))
    return replace(info, content_fingerprint=content, output_fingerprint=output, early_output_fingerprint=early)


def has_output(info: PipelineInfo, fingerprint: str) -> bool:
    """A stream that began on a server of the first release knows its fingerprint without that ending."""
    return fingerprint in (
        info.output_fingerprint,
        info.output_fingerprint.partition("-")[0],
        info.early_output_fingerprint,
    )
