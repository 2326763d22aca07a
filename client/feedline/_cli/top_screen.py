"""Lays an overview of the servers out for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from feedline._display.overview import Health, Overview, PipelineOverview, ServerOverview, TrainerOverview, Verdict
from feedline._display.terminal import counted, number_text, printable, size_text

_COLOURS: dict[Health, str] = {
    "down": "red",
    "stalled": "red",
    "failed": "red",
    "starved": "yellow",
    "warming": "blue",
    "fed": "green",
    "measuring": "default",
    "idle": "default",
}
_BARS = " ▁▂▃▄▅▆▇█"
_MOST_BAD = 3
_LINES_BESIDE_TRAINERS = 9  # The lines that a pipeline takes without its trainers.


def screen(overview: Overview, width: int, height: int | None = None) -> RenderableType:
    """With a `height`, lists of trainers are cut to fit it."""
    pipelines = sorted(overview.pipelines, key=lambda pipeline: pipeline.verdict.state == "idle")
    most = None
    if height is not None:
        room = height - len(overview.servers) - 4 - _LINES_BESIDE_TRAINERS * len(pipelines)
        room -= sum(bool(pipeline.sources) + (pipeline.tokens_per_second is not None) for pipeline in pipelines)
        most = max(room // max(sum(bool(pipeline.trainers) for pipeline in pipelines), 1), 2)
    heads = "server", "", "up for", "busy threads", "samples/s", "sent/s"
    parts: list[RenderableType] = [_verdict(overview.verdict), "", _table(heads, map(_server, overview.servers), 2)]
    for pipeline in pipelines:
        parts += ["", *_pipeline(pipeline, width, most, with_verdict=len(pipelines) > 1)]
    return Group(*parts)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _verdict(verdict: Verdict) -> Text:
    return Text.assemble(_text(verdict.headline, f"bold {_COLOURS[verdict.state]}"), " ", _text(verdict.advice))


def _table(heads: Sequence[str], rows: Iterable[Sequence[str | Text]], on_the_left: int) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for number, head in enumerate(heads):
        table.add_column(head, justify="left" if number < on_the_left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(_text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _server(server: ServerOverview) -> list[str | Text]:
    if server.error is not None:
        return [server.address, _text(f"down: {server.error}", "red")]
    whole = server.processes_serving == server.processes
    state = "up" if whole else f"{server.processes_serving} of {server.processes} processes"
    return [
        server.address,
        _text(state, "green" if whole else "yellow"),
        str(timedelta(seconds=round(server.uptime_seconds))),
        f"{server.busy_threads:.1f} of {server.threads}",
        number_text(server.samples_per_second),
        size_text(server.bytes_per_second),
    ]


def _pipeline(
    pipeline: PipelineOverview, width: int, most: int | None, *, with_verdict: bool
) -> Iterator[RenderableType]:
    history, trainers = pipeline.history, pipeline.trainers
    yield Text.assemble(_text(pipeline.name, "bold"), "  ", _text(pipeline.summary, "dim"))
    if with_verdict:
        yield _verdict(pipeline.verdict)
    if trainers or any(history.samples_per_second):
        lines: dict[str, tuple[str, Sequence[float], str]] = {
            "samples/s": (number_text(pipeline.samples_per_second), history.samples_per_second, "blue"),
            "pending": (f"{history.pending[-1]:,}", history.pending, "yellow"),
            "ready": (f"{history.ready[-1]:,}", history.ready, "green"),
        }
        if pipeline.tokens_per_second is not None:
            lines = {"tokens/s": (number_text(pipeline.tokens_per_second), history.tokens_per_second, "blue")} | lines
        for name, (now, values, colour) in lines.items():
            yield Text.assemble((f"{name:<10}", "dim"), f"{now:>10}  ", (_sparkline(values, width - 22), colour))
    if shares := [f"{source.name} {source.share:.1%}" for source in pipeline.sources if source.share is not None]:
        yield Text.assemble((f"{'shares':<10}", "dim"), _text(", ".join(shares)))
    if trainers:
        heads = "trainer", "rank", "epoch", "position", "samples/s", "waits", "for"
        yield _table(heads, (_trainer(trainer, pipeline.num_samples) for trainer in trainers[:most]), 1)
    if more := len(trainers) - len(trainers[:most]):
        yield _text(f"and {counted(more, 'more trainer')}", "dim")
    if pipeline.bad_samples_met:
        yield _text(f"Bad samples were met {counted(pipeline.bad_samples_met, 'time')}. The latest:", "red")
        yield from (_text(f"  {bad['key']}: {bad['cause']}") for bad in pipeline.bad_samples[:_MOST_BAD])


def _trainer(trainer: TrainerOverview, num_samples: int | None) -> list[str | Text]:
    place = f"{trainer.position:,}" + (f" of {num_samples:,}" if num_samples else "")
    row = [trainer.tag or trainer.id[:8], f"{trainer.rank} of {trainer.world_size}", str(trainer.epoch), place]
    if not trainer.is_active:
        return [*row, _text(f"silent for {timedelta(seconds=round(trainer.silent_seconds))}", "dim")]
    if trainer.bottleneck is None:
        return [*row]
    style = "green" if trainer.bottleneck == "nothing" else "yellow"
    wait = _text(f"{trainer.wait_fraction:.0%}", style)
    return [*row, number_text(trainer.samples_per_second or 0), wait, _text(trainer.bottleneck, style)]


def _sparkline(values: Sequence[float], width: int) -> str:
    shown = values[-max(width, 1) :]
    highest = max(shown, default=0) or 1
    return "".join(_BARS[max(round(value / highest * (len(_BARS) - 1)), value > 0)] for value in shown)
