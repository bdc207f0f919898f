"""Reads how the job is set up, and finds the lines that set it up so."""

import os
import re
from typing import Any, Literal

from fkat_core import Frame
from fkat_doctor._evidence.user_code import SETTINGS, UserCode
from fkat_doctor._record.costs import Costs
from fkat_doctor._record.places import Line, line_of
from fkat_doctor._record.training import Setup

_DEBUGGING = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "PYTHONTRACEMALLOC": r"[1-9]\d*",
}


def debugging_variables() -> dict[str, str]:
    """The environment's debugging variables that are turned on."""
    given = {name: os.environ.get(name, "").strip().upper() for name in _DEBUGGING}
    return {name: value for name, value in given.items() if re.fullmatch(_DEBUGGING[name], value)}


def style_of(trainer: Any) -> Literal["Trainer", "TrainingArguments"] | None:
    """The class through which the user sets up this trainer: Lightning's or Hugging Face's."""
    if hasattr(trainer, "val_check_interval"):
        return "Trainer"
    arguments = getattr(trainer, "args", None)
    return "TrainingArguments" if hasattr(arguments, "eval_steps") else None


def lines_of_settings(
    code: UserCode,
    setup: Setup,
    seen: Costs,
    world_size: int,
) -> dict[str, Line]:
    """Return the user's lines that make settings, by the name of each setting.

    Searching the user's files takes time, so it looks only for settings that bear on what the job was seen to do.
    """
    frames: dict[str, Frame | None] = {name: code.setting([name]) for name in setup.variables}
    activities = {place.activity for place in seen}
    if setup.trainer:
        for name in activities & {"validation", "checkpoint"}:
            frames[name] = code.setting(SETTINGS[name])
    if "epoch_start" in activities and setup.workers_started:
        loaders = SETTINGS["epoch_start"]
        frames["training loader"] = code.setting(loaders, rather_not=r"(?i)val|test")
        frames["validation loader"] = code.setting(loaders, rather_not=r"(?i)train")
    if any(place.doing == "anomaly" for place in seen):
        frames["anomaly"] = code.setting([r"detect_anomaly(\(|=)(?!False)"])
    if setup.threads * setup.ranks_on_node > setup.cores:
        frames["threads"] = code.setting([r"set_num_threads\(", r"(OMP|MKL)_NUM_THREADS"])
    if world_size > 1:
        frames["backward"] = code.setting([r"\.backward\("])
        wrappers = r"\b(DistributedDataParallel|DDP|FSDP|fully_shard)\("
        frames["parallelism"] = code.setting([wrappers, r"\bstrategy="])
    lines = {name: line_of(frame) for name, frame in frames.items()}
    return {name: line for name, line in lines.items() if line}
