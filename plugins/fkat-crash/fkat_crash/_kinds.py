"""What `fkat explain` says of this plugin's findings."""

from fkat_core import Explanation

EXPLANATIONS = [
    Explanation(
        "device_out_of_memory",
        meaning="A GPU ran out of memory, and these are the tensors that filled it.",
        method=(
            "When the error is raised, the job's variables, its model and its optimizer are searched for tensors on "
            "that GPU. With `allocation_lines`, the allocator's history gives the line that made each."
        ),
        advice=(
            "Start with the largest holder. Activations shrink with a smaller batch or with checkpointing. A list of "
            "outputs or losses usually needs detach() or item()."
        ),
    ),
]
