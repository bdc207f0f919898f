"""How the facts become plain data under the keys of the audit's evidence, and facts again."""

from collections.abc import Mapping
from typing import Any, get_args

import attrs

from fkat_audit._facts import (
    Epoch,
    GradientStreak,
    LearningInEval,
    LoaderFacts,
    OptimizerFacts,
    ParameterFacts,
    ParameterTable,
    RankGroup,
    Training,
)
from fkat_audit._study_facts import Study

EARLIER_FINDINGS = "earlier findings"
"""The key for what was found in trainings whose evidence has made room for later ones."""
_TRAININGS_KEPT = 4


def key_of(number: int) -> str:
    """The key of a training's evidence. Trainings take turns at a few keys, so that a sweep of any length has room."""
    return f"training {number % _TRAININGS_KEPT}"


def stored_trainings(evidence: Mapping[str, Any]) -> list[Training]:
    """The trainings that the evidence holds, oldest first."""
    keys = map(key_of, range(_TRAININGS_KEPT))
    trainings = [load_training(evidence[key]) for key in keys if key in evidence]
    return sorted(trainings, key=lambda training: training.number)


def as_data(value: Any) -> Any:
    if isinstance(value, ParameterTable):  # which has too many rows to name the fields in each
        fields = attrs.asdict(value, recurse=False)
        return fields | {"optimizers": as_data(value.optimizers), "columns": ParameterFacts._fields}
    if isinstance(value, Training):
        return {name: as_data(field) for name, field in attrs.asdict(value, recurse=False).items()}
    if hasattr(value, "_asdict"):
        return {name: as_data(field) for name, field in value._asdict().items()}
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    return value


def load_training(data: dict[str, Any]) -> Training:
    facts: dict[str, Any] = {
        "parameters": _load_table(data["parameters"]),
        "former_parameters": _load_table(data["former_parameters"]),
        "streaks": [GradientStreak(**streak) for streak in data["streaks"]],
        "learning_in_eval": [LearningInEval(**part) for part in data["learning_in_eval"]],
        "epochs": [Epoch(**_with_loader(epoch)) for epoch in data["epochs"]],
        "study": _load(Study | None, data.get("study")),
        "groups": [_load_group(group) for group in data["groups"]],
    }
    return Training(**data | facts)


def _load(kind: Any, data: Any) -> Any:
    """Rebuild nested named tuples of this `kind` from plain data, by their annotations."""
    if type(data) is dict:
        record = next(option for option in (kind, *get_args(kind)) if hasattr(option, "_fields"))
        kinds = record.__annotations__
        fields = {name: _load(kinds[name], value) for name, value in data.items()}
        return record(**fields)
    if type(data) is list:
        return [_load(get_args(kind)[0], item) for item in data]
    return data


def _load_table(data: dict[str, Any] | None) -> ParameterTable | None:
    if data is None:
        return None
    optimizers = [OptimizerFacts(**optimizer) for optimizer in data["optimizers"]]
    parameters = []
    for row in data["parameters"]:
        fields = dict(zip(data["columns"], row, strict=True))
        parameters.append(ParameterFacts(**fields))
    return ParameterTable(data["step"], data["batch"], data["is_whole"], optimizers, parameters)


def _load_group(data: dict[str, Any]) -> RankGroup:
    fields = _with_loader(data)
    part = data["part_in_eval"]
    fields["part_in_eval"] = LearningInEval(**part) if part else None
    return RankGroup(**fields)


def _with_loader(data: dict[str, Any]) -> dict[str, Any]:
    loader = LoaderFacts(**data["loader"]) if data["loader"] else None
    return data | {"loader": loader}
