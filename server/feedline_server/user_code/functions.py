"""Keeps the identity and the dependencies of each user's function in one set of pipelines."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from feedline_server.cache.dependencies import Dependencies, DependencyLog, state_of
from feedline_server.core.errors import PipelineError
from feedline_server.core.fingerprint import digest_of_value
from feedline_server.user_code.identity import CodeIdentity, identify, name_of
from feedline_server.user_code.survey import (
    DependencySurvey,
    digest_of_state,
    has_state,
    location_of,
    named_files,
    reads_only_inputs,
)
from feedline_server.user_code.watching import ReadTracker


class UserFunctions:
    """Identifies each function once, before any of them has run, since running one may change what it captures."""

    def __init__(self, uses: Iterable[tuple[Callable[..., Any], str]] = ()) -> None:
        """`uses` pairs each function with the name of a pipeline that uses it."""
        self._known: list[tuple[Callable[..., Any], CodeIdentity, str]] = []
        self._watches: list[tuple[Callable[..., Any], ReadTracker]] = []
        self._steps: dict[str, list[Dependencies]] = {}
        for function, pipeline in uses:
            self._entry(function, pipeline)

    def identity(self, function: Callable[..., Any], pipeline: str) -> CodeIdentity:
        return self._entry(function, pipeline)[0]

    def recipe(self, function: Callable[..., Any], version: str | None, pipeline: str) -> dict[str, str]:
        """Returns the digests that key a function's results in the cache.

        Two objects of one class may differ only in an opaque attribute, such as an open database. Such twins are told
        apart by the first pipeline that uses each, and by their order within that pipeline.
        """
        identity, first_user = self._entry(function, pipeline)
        twins = [(other, user) for other, theirs, user in self._known if identity.opaque and theirs == identity]
        values = identity.values
        if len(twins) > 1:
            order = [is_same(other, function) for other, user in twins if user == first_user].index(True)
            values = digest_of_value([values, first_user, order])
        return {"code": identity.text, "captured values": values, "version": version or ""}

    def watch(self, function: Callable[..., Any], version: str | None, *, is_dataset: bool = False) -> Dependencies:
        """Starts to track what a cached function reads in this process. Call this before the function runs."""
        if (known := self.watched(function)) is not None:
            return known
        survey = DependencySurvey.of(function)
        if is_dataset:  # The dataset's graph already shows the state of TensorFlow's objects.
            survey.objects = [each for each in survey.objects if not type(each[1]).__module__.startswith("tensorflow.")]
        dependencies = dependencies_of(survey, name_of(function), version)
        self._watches.append((function, ReadTracker(survey, dependencies)))
        return dependencies

    def watched(self, function: Callable[..., Any]) -> Dependencies | None:
        return next((watch.dependencies for other, watch in self._watches if is_same(other, function)), None)

    def watch_step(self, function: Callable[..., Any], version: str | None, pipeline: str) -> None:
        if (dependencies := self.watch(function, version)) not in self._steps.setdefault(pipeline, []):
            self._steps[pipeline].append(dependencies)

    def dependencies_of_steps(self, pipeline: str) -> DependencyLog:
        """Returns the dependency log of those of a pipeline's steps that have been watched so far."""
        return DependencyLog(list(self._steps.get(pipeline, ())))

    def _entry(self, function: Callable[..., Any], pipeline: str) -> tuple[CodeIdentity, str]:
        for other, identity, first_user in self._known:
            if is_same(other, function):
                return identity, first_user
        self._known.append((function, identify(function), pipeline))
        return self._known[-1][1:]


def dependencies_of(
    survey: DependencySurvey, what: str, version: str | None, is_input: Callable[[str], bool] = lambda path: False
) -> Dependencies:
    """Returns the dependencies that are known before a function runs. A file that `is_input` counts only for its
    input."""
    states: dict[str, list[str]] = {}
    for name, value in survey.objects:
        if not has_state(value):
            continue
        if (state := digest_of_state(value)) is not None:
            states.setdefault(name, []).append(state)
        elif version is None:
            raise PipelineError(
                f"{what} captures {name}, a {type(value).__name__}, whose state cannot be digested, so the cache could "
                'not tell when it changes. Set version="1" beside the function, and a new `version` after each change'
            )
    fixed = {f"object {name}": digest_of_value(each) for name, each in states.items()}
    files = [f"file {path}" for path in sorted(named_files(survey)) if not is_input(os.path.abspath(path))]
    fixed |= {key: state_of(key) for key in [*files, *(f"library {name}" for name in survey.libraries)]}
    is_complete = not files and (not states or version is not None) and reads_only_inputs(survey)
    return Dependencies(fixed, is_complete=is_complete, location=" ".join(location_of(survey)))


def is_same(one: object, other: object) -> bool:
    """Tells whether two callables are the same. `is` fails for methods, since each look-up makes a new object."""
    return all(getattr(one, part, one) is getattr(other, part, other) for part in ("__self__", "__func__"))
