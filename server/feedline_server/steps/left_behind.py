"""Guards against fields that belong to an image, and would stay as they are while it moves."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from feedline_server.core.errors import PipelineError
from feedline_server.core.samples import Field, Schema


@dataclass(frozen=True)
class LeftBehind:
    missed: Mapping[str, bool] = field(default_factory=dict)
    """The fields that were data when the image was moved, and whether that depended on a draw."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The fields that users' code seems to have made of boxes, their values or masks, each with its old name."""

    def after_move(self, step: str, schema: Schema, box_fields: Collection[str], *, drawn: bool) -> "LeftBehind":
        data = [name for name, field in schema.items() if field.kind == "data" and name not in box_fields]
        if strays := [name for name in data if name in self.renamed]:
            raise PipelineError(
                f'{step}: a step before it seems to have renamed "{self.renamed[strays[0]]}" to "{strays[0]}", which '
                f"would not follow the image. Keep the name, put {step} before that step, or declare the new boxes "
                "or mask under `fields`"
            )
        return replace(self, missed={name: drawn or self.missed.get(name, False) for name in data})

    def after_code(self, before: Schema, box_fields: set[str], after: Schema, passed: set[str]) -> "LeftBehind":
        """Code or a cache ends a run of moves. Later steps can repeat it for another picture, unless it drew."""
        followers = box_fields | self.renamed.keys() | {name for name, old in before.items() if old.kind == "mask"}
        gone = [name for name in before if name in followers and name not in after]
        if not any(new.is_boxes for new in after.values()):  # Then their values have nothing to stay in line with.
            gone = [name for name in gone if before[name].is_boxes or before[name].is_mask]
        renamed = {name: old for name, old in self.renamed.items() if name in after}
        for name in after.keys() - before.keys():
            if olds := [old for old in gone if _could_be(before[old], after[name])]:
                renamed[name] = next((old for old in olds if before[old].shape[1:] == after[name].shape[1:]), olds[0])
        goes_on = any(new.is_picture for new in after.values())
        return LeftBehind({name: True for name in passed if goes_on and self.missed.get(name)}, renamed)

    def after_declaring(self, boxes: str, schema: Schema) -> "LeftBehind":
        """Whoever declares renamed boxes also says which lists go with them."""
        if boxes not in self.renamed:
            return self
        others = [name for name, new in schema.items() if name != boxes and (new.is_boxes or new.is_mask)]
        return replace(self, renamed={name: self.renamed[name] for name in others if name in self.renamed})

    def with_view(self, view: "LeftBehind", names: Mapping[str, str]) -> "LeftBehind":
        """`names` gives the view's own fields those that they have after `views`."""
        missed = {names.get(name, name): drawn or self.missed.get(name, False) for name, drawn in view.missed.items()}
        renamed = {names.get(name, name): old for name, old in view.renamed.items()}
        return LeftBehind({**self.missed, **missed}, {**self.renamed, **renamed})


def _could_be(old: Field, new: Field) -> bool:
    if old.is_mask and (old.kind == "mask" or old.ragged):
        return new.is_mask
    return bool(new.shape) and not new.ragged and (new.varies or old.shape[1:] in (new.shape[1:], new.shape))
