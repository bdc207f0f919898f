"""What NCCL's Flight Recorder would hold for a job with tensor parallelism of 4, that stalls in its last step."""

from collections import Counter
from types import MappingProxyType

from fkat_crash._collectives.recorder import from_entries
from fkat_crash._collectives.snapshot import Snapshot

STEPS = 8


class Job:
    FAULTS = MappingProxyType(
        {
            "absent": "absent",
            "barrier": "mismatch",
            "shape": "mismatch",
            "dtype": "mismatch",
            "stuck kernel": "absent",
            "swapped groups": "other_group",
        }
    )
    """With the reason that each should get."""

    def __init__(self, size, fault=None, culprit=None):
        self.size, self.entries, self._counts = size, {rank: [] for rank in range(size)}, Counter()
        for rank in range(size):
            tensor, experts, data = f"tp{rank // 4}", f"ep{rank // 4}", f"dp{rank % 4}"
            for _ in range(STEPS):
                self.call(rank, tensor, "all_reduce", is_done=True)
                self.call(rank, experts, "all_to_all", is_done=True)
                self.call(rank, data, "_reduce_scatter_base", is_done=True)
            own = fault if rank == culprit else None
            is_held_up = culprit is None or rank // 4 == culprit // 4
            calls = [(tensor, "all_reduce"), (experts, "all_to_all"), (data, "_reduce_scatter_base")]
            odd = {
                "absent": [],
                "swapped groups": calls[1::-1] + calls[2:],
                "barrier": [(tensor, "all_reduce_barrier")],
            }
            for index, (group, name) in enumerate(odd.get(own, calls)):
                entry = self.call(rank, group, name, is_done=not is_held_up and group != data)
                if index == 0 and own in ("shape", "dtype"):
                    entry.update({"input_sizes": [[7, 64]]} if own == "shape" else {"input_dtypes": ["Float"]})
                # Only with TORCH_NCCL_ENABLE_TIMING does torch tell what has started.
                if fault == "stuck kernel" and not own and not entry["retired"] and index == (0 if is_held_up else 2):
                    entry["state"] = "started"

    def call(self, rank, group, name, is_done):
        is_p2p = name.startswith(("send", "recv"))
        self._counts[rank, group] += not is_p2p
        entry = {
            "process_group": (group, "undefined"),
            "collective_seq_id": self._counts[rank, group],
            "profiling_name": f"nccl:{name}",
            "input_sizes": [[1]] if "barrier" in name else [[8, 64]],
            "input_dtypes": ["BFloat16"],
            "state": "completed" if is_done else "scheduled",
            "retired": is_done,
            "is_p2p": is_p2p,
            "frames": [{"name": "train", "filename": "/job/train.py", "line": 7}],
        }
        self.entries[rank].append(entry)
        return entry

    def snapshots(self):
        """Through JSON, as they travel."""
        found = {}
        for rank, entries in self.entries.items():
            first = rank // 4 * 4
            members = {f"{kind}{rank // 4}": [*range(first, first + 4)] for kind in ("tp", "ep")}
            members[f"dp{rank % 4}"] = [*range(rank % 4, self.size, 4)]
            where = {"step": STEPS + 1, "stage": "train", "stack": '  File "/job/train.py", line 9, in train\n'}
            found[rank] = Snapshot.from_json(Snapshot(rank, from_entries(entries, members), where).to_json())
        return found
