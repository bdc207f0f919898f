"""What each Xid means, and what NVIDIA's Xid catalog says to do at once. The README names the edition."""

import enum
from typing import Literal, NamedTuple

Blame = Literal["hardware", "transient", "application", "harmless", "unknown"]

CONTAINED_MEMORY_ERROR = 94


class Remedy(enum.Enum):
    """What NVIDIA's catalog says to do about an Xid."""

    IGNORE = "ignore it"
    RESTART_JOB = "restart the job"
    RESET_GPU = "reset the GPU"
    REBOOT = "reboot the node"
    RESTART_VM = "restart the virtual machine"
    CHECK_CABLES = "check the GPU's seating and cables"
    UPDATE = "update the driver and the firmware"
    ASK_DRIVER = "reset the GPU only if the error's details call for it"
    FOLLOW_OTHER = "go by the Xid that came with it"
    CONTACT_SUPPORT = "contact support"
    NONE_GIVEN = ""


_NEEDS_AN_OPERATOR = {
    Remedy.RESET_GPU,
    Remedy.REBOOT,
    Remedy.RESTART_VM,
    Remedy.CHECK_CABLES,
    Remedy.UPDATE,
}
_CAUSED_BY_PROGRAMS = {11, 13, 25, 31, 32, 43, 69, 80}

_CATALOG: dict[Remedy, dict[str, tuple[int, ...]]] = {
    Remedy.RESET_GPU: {
        "it timed out and stopped working": (46,),
        "a double-bit ECC error": (48,),
        "its microcontroller halted": (62,),
        "bad memory could not be remapped": (64,),
        "an uncontained memory error": (95,),
        "a context switch timed out": (109,),
        "a security fault": (110,),
        "its firmware did not answer": (119,),
        "an error in its firmware": (120,),
        "a link could not be trained": (136,),
        "an unrecovered ECC error": (140,),
        "it failed to initialise": (143,),
        "an NVLink error that software raised": (155,),
        "a part of it was retired": (156,),
        "a fatal timeout": (158,),
    },
    Remedy.REBOOT: {"it fell off the bus": (79,)},
    Remedy.RESTART_VM: {"a key could not be rotated": (151,)},
    Remedy.CHECK_CABLES: {"its auxiliary power is not connected": (54,)},
    Remedy.UPDATE: {"a virtual GPU failed to start": (78,)},
    Remedy.RESTART_JOB: {
        "its work stalled": (8,),
        "it was sent commands that are invalid or corrupt": (11, 25, 32, 80),
        "an exception in a kernel": (13,),
        "an illegal memory access": (31,),
        "an error in a copy engine": (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)),
        "an error in its video processor": (60,),
        "an error in a video decoder": (68, 83, 84, 88, 89, 96, 97, 98),
        "a class error in its graphics engine": (69,),
        "an error in a JPEG decoder": (82, *range(99, 106)),
        "an error in an optical flow engine": (86, 139),
        "a contained memory error": (CONTAINED_MEMORY_ERROR,),
    },
    # The catalog decides these by details that an Xid's event does not carry. The driver's recovery action stands in.
    Remedy.ASK_DRIVER: {
        "an NVLink error": (74, *range(144, 151)),
        "an error on its link to the CPU": (159,),
    },
    Remedy.FOLLOW_OTHER: {
        "clean-up after a process ended": (45,),
        "the driver changed its recovery action": (154,),
    },
    Remedy.IGNORE: {
        "a complaint of the driver's firmware": (37, 38),
        "a kernel was stopped after a fault": (43,),
        "a fault during a context switch": (44,),
        "bad memory is marked for remapping": (63,),
        "an illegal access by the driver": (66, 67),
        "a high rate of corrected ECC errors": (92,),
        "its InfoROM has been written too often": (93,),
        "a test message": (106, 107),
        "a chip-to-chip link error": (121,),
        "a privilege error on an NVLink": (137,),
        "an error in CUDA's fast path": (141,),
        "an error in a deep learning accelerator": (152, 153),
        "a part of it could not be retired": (157,),
        "a channel was retired": (160,),
        "a channel could not be retired": (161,),
    },
    Remedy.CONTACT_SUPPORT: {"an error in a video encoder": (142,)},
    Remedy.NONE_GIVEN: {
        "news of its power smoothing circuit": (162, 163, 164, 165),
        "an error of confidential computing": (166, 170),
        "a fatal PCIe timeout": (167,),
        "errors in its write-protected memory": (168,),
        "a microcontroller halted": (169,),
        "details of a double-bit ECC error": (171, 172),
    },
}


class Xid(NamedTuple):
    """One of the numbered errors that NVIDIA's driver reports."""

    code: int
    meaning: str
    remedy: Remedy

    @property
    def text(self) -> str:
        return f"Xid {self.code} ({self.meaning})" if self.meaning else f"Xid {self.code}"

    @property
    def blame(self) -> Blame:
        """Whose fault the Xid is. Only `hardware` is a reason to leave the node."""
        if self.code in _CAUSED_BY_PROGRAMS:
            return "application"
        if self.remedy in _NEEDS_AN_OPERATOR:
            return "hardware"
        if self.remedy in (Remedy.RESTART_JOB, Remedy.ASK_DRIVER):
            return "transient"
        if self.remedy in (Remedy.IGNORE, Remedy.FOLLOW_OTHER):
            return "harmless"
        return "unknown"

    @property
    def advice(self) -> str:
        if self.remedy is Remedy.NONE_GIVEN:
            return "No action for it is known. Look it up in NVIDIA's newest Xid catalog."
        return f"NVIDIA's Xid catalog says to {self.remedy.value}."


def look_up(code: int) -> Xid:
    for remedy, meanings in _CATALOG.items():
        for meaning, codes in meanings.items():
            if code in codes:
                return Xid(code, meaning, remedy)
    return Xid(code, "", Remedy.NONE_GIVEN)
