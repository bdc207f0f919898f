"""One GPU as NVIDIA's driver sees it. NVML needs no CUDA context, and puts no work on the device."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

# Drivers before 535 have only the first name, and NVIDIA means to remove it.
_REASON_QUERIES = (
    "nvmlDeviceGetCurrentClocksThrottleReasons",
    "nvmlDeviceGetCurrentClocksEventReasons",
)
_REASONS = {
    "heat": ("SwThermalSlowdown", "HwThermalSlowdown"),
    "power_brake": ("HwPowerBrakeSlowdown",),
    "hardware": ("HwSlowdown",),
    "power_cap": ("SwPowerCap",),
    "idleness": ("GpuIdle",),
}
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings have no name for.
_RECOVERY_ACTION_FIELD = 230
_ROWS = (
    "gpu_rows_remapped_corrected",
    "gpu_rows_remapped_uncorrected",
    "gpu_remap_pending",
    "gpu_remap_failed",
)


class Card:
    """One GPU, whose `index` is the one that nvidia-smi shows.

    A MIG slice has no index, and a card that is lost may have no handle.
    """

    def __init__(self, nvml: Any, index: int | None, handle: Any) -> None:
        self.nvml = nvml
        self.index = index
        self.handle = handle

    def read(self) -> dict[str, float]:
        """Whichever metrics this card and driver support."""
        nvml = self.nvml
        handle = self.handle
        if handle is None:
            return {"gpu_lost": 1}
        queries: list[Callable[[], dict[str, float]]] = [
            lambda: {"gpu_percent": nvml.nvmlDeviceGetUtilizationRates(handle).gpu},
            lambda: {"gpu_power_watts": nvml.nvmlDeviceGetPowerUsage(handle) / 1000},
            lambda: {"gpu_temperature_celsius": self._temperature()},
            lambda: {"gpu_sm_clock_mhz": self._clock(nvml.NVML_CLOCK_SM)},
            lambda: {"gpu_max_sm_clock_mhz": self._highest_clock(nvml.NVML_CLOCK_SM)},
            lambda: {"gpu_memory_clock_mhz": self._clock(nvml.NVML_CLOCK_MEM)},
            lambda: {"gpu_ecc_corrected": self._ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)},
            lambda: {"gpu_ecc_uncorrected": self._ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)},
            lambda: dict(zip(_ROWS, nvml.nvmlDeviceGetRemappedRows(handle), strict=False)),
            self._memory,
            self._reasons,
            self._recovery_action,
        ]
        values: dict[str, float] = {}
        for query in queries:
            try:
                values |= query()
            except nvml.NVMLError as error:
                if getattr(error, "value", None) in _codes(nvml, "GPU_IS_LOST", "RESET_REQUIRED"):
                    values["gpu_lost"] = 1
            except AttributeError:
                continue  # another version of the bindings
        return values

    def _temperature(self) -> Any:
        return self.nvml.nvmlDeviceGetTemperature(self.handle, self.nvml.NVML_TEMPERATURE_GPU)

    def _clock(self, kind: int) -> Any:
        return self.nvml.nvmlDeviceGetClockInfo(self.handle, kind)

    def _highest_clock(self, kind: int) -> Any:
        return self.nvml.nvmlDeviceGetMaxClockInfo(self.handle, kind)

    def _memory(self) -> dict[str, float]:
        memory = self.nvml.nvmlDeviceGetMemoryInfo(self.handle)
        return {"gpu_used_bytes": memory.used, "gpu_total_bytes": memory.total}

    def _recovery_action(self) -> dict[str, float]:
        """What the driver says that the card needs. Older drivers do not say."""
        (field,) = self.nvml.nvmlDeviceGetFieldValues(self.handle, [_RECOVERY_ACTION_FIELD])
        if field.nvmlReturn != self.nvml.NVML_SUCCESS:
            return {}
        return {"gpu_recovery_action": field.value.uiVal}

    def _ecc(self, kind: int) -> int:
        """The number of memory errors of this kind."""
        nvml = self.nvml
        return int(nvml.nvmlDeviceGetTotalEccErrors(self.handle, kind, nvml.NVML_VOLATILE_ECC))

    def _reasons(self) -> dict[str, float]:
        nvml = self.nvml
        for query in _REASON_QUERIES:
            with contextlib.suppress(nvml.NVMLError, AttributeError):
                mask = getattr(nvml, query)(self.handle)
                values: dict[str, float] = {}
                for reason, names in _REASONS.items():
                    is_set = any(mask & _reason_bit(nvml, name) for name in names)
                    values[f"gpu_throttled_by_{reason}"] = is_set
                return values
        return {}


def start() -> Any:
    """The bindings, or None on a machine without NVIDIA's driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def by_index(nvml: Any, index: int) -> Card:
    try:
        return Card(nvml, index, nvml.nvmlDeviceGetHandleByIndex(index))
    except nvml.NVMLError as error:
        if getattr(error, "value", None) in _codes(nvml, "GPU_IS_LOST"):
            return Card(nvml, index, None)
        raise


def by_uuid(nvml: Any, uuid: str) -> Card:
    """The card or MIG slice with this UUID. As in CUDA, a card's may be cut short. torch's lacks the "GPU-"."""
    wanted = uuid.lower().removeprefix("gpu-")
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):  # a neighbour may be lost, or not ours to read
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            its_uuid = os.fsdecode(nvml.nvmlDeviceGetUUID(handle))
            if its_uuid.lower().removeprefix("gpu-").startswith(wanted):
                return Card(nvml, index, handle)
    uuid_of_slice = uuid if uuid.startswith("MIG-") else f"MIG-{uuid}"
    return Card(nvml, None, nvml.nvmlDeviceGetHandleByUUID(uuid_of_slice))


def by_position(nvml: Any, position: int) -> Card | None:
    """A guess at the card that has this index in CUDA, or None if no card is visible.

    NVML ignores CUDA_VISIBLE_DEVICES, and may order devices differently.
    """
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = _every_index(nvml) if listed is None else listed.split(",")
    visible = []
    for name in map(str.strip, names):
        if not (name.isdecimal() or name.upper().startswith(("GPU-", "MIG-"))):
            break  # as CUDA does at the first entry that it cannot read
        visible.append(name)
    if not visible:
        return None
    name = visible[position % len(visible)]
    return by_index(nvml, int(name)) if name.isdecimal() else by_uuid(nvml, name)


def _every_index(nvml: Any) -> list[str]:
    return [str(index) for index in range(nvml.nvmlDeviceGetCount())]


def _codes(nvml: Any, *names: str) -> list[int]:
    """The numbers of those of these errors that the bindings know."""
    codes = [getattr(nvml, f"NVML_ERROR_{name}", 0) for name in names]
    return [code for code in codes if code]


def _reason_bit(nvml: Any, name: str) -> int:
    under_old_name = getattr(nvml, f"nvmlClocksThrottleReason{name}", 0)
    return int(under_old_name or getattr(nvml, f"nvmlClocksEventReason{name}"))
