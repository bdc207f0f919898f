"""What `fkat explain` says of this plugin's findings."""

from fkat_core import Explanation

EXPLANATIONS = [
    Explanation(
        "input_bound",
        meaning=(
            "Training waits for its data. The finding names the line in your dataset or collate function, in "
            "DataLoader workers too."
        ),
        method=(
            "The wait for each batch is timed, and stack samples say where it goes. Beyond 2 ms a batch, it has to "
            "take 20% of the training time. A batch has to take 4 ms, or 25 ms if it is made at none of your lines. "
            "On a GPU only the time in which the device is idle counts, and a copy to it that takes 15% counts too. "
            "Training time runs from the fourth step to the last, without profiled steps and compiling."
        ),
        advice=(
            "Use as many DataLoader workers as the finding says. Or make that line cheaper, or do its work once "
            "before training."
        ),
    ),
    Explanation(
        "validation_bound",
        meaning=(
            "Validation takes much of the training time. The finding names the line that decides how often it runs."
        ),
        method=(
            "It takes three validations and 40% of the training time, or 55% if it comes once an epoch or under five "
            "times. In a plain loop, time in eval mode is validation only if a DataLoader or a loss function shows "
            "that. Training time runs from the fourth step to the last, without profiled steps and compiling."
        ),
        advice="Validate at the interval that the finding gives, or on fewer samples.",
    ),
    Explanation(
        "checkpoint_bound",
        meaning="Saving checkpoints takes much of the training time.",
        method=(
            "Each save is timed. It takes three of them, and 25% of the training time. Training time runs from the "
            "fourth step to the last, without profiled steps and compiling."
        ),
        advice="Save at the interval that the finding gives, save less, or save in the background.",
    ),
    Explanation(
        "epoch_start",
        meaning="Much time passes between the end of one epoch and the first batch of the next.",
        method=(
            "It takes three epochs and 25% of the training time, beyond what making a first batch takes, and "
            "starting workers for a dataset that is new. Training time runs from the fourth step to the last, "
            "without profiled steps and compiling."
        ),
        advice=(
            "If workers start anew each time, give the DataLoader persistent_workers=True. Otherwise make the named "
            "line cheaper, or run it less often."
        ),
    ),
    Explanation(
        "communication_bound",
        meaning="The ranks spend much of each step exchanging data. It needs the plugin dpsync.",
        method=(
            "Even the last rank to arrive at a collective waits 8 ms and 35% of the step. If gradients are "
            "synchronised for each batch of an accumulation, 20% is enough."
        ),
        advice=(
            "Accumulate under DDP's no_sync(). Otherwise use larger batches, or make the named collective smaller or "
            "rarer."
        ),
    ),
    Explanation(
        "host_bound",
        meaning="The GPU stands idle, because Python does not give it work in time.",
        method=(
            "With each stack sample the device is asked whether it has work. It takes a synchronisation in every step "
            "without which 15% of the training time would be gained, or a device that idles for 25%."
        ),
        advice=(
            "Move calls such as item() and cpu() out of the step, or make them rarer. If launching is too slow, try "
            "larger batches, torch.compile or CUDA graphs."
        ),
    ),
    Explanation(
        "slow_setting",
        meaning=(
            "A setting slows every step: anomaly mode, more threads than cores, a garbage collection in each step, or "
            "a debugging variable such as CUDA_LAUNCH_BLOCKING."
        ),
        method=(
            "The settings are read, and their cost is measured where it can be. The stacks that anomaly mode notes "
            "have to take 8% of the training time, and threads or collections 25%."
        ),
        advice="Remove the setting that the finding names, or set the number of threads that it gives.",
    ),
    Explanation(
        "slow_line",
        meaning="One line outside the model, the optimizer and the input takes much of the training time.",
        method=(
            "Stacks are sampled from outside the process. The line has to take 25% of the training time and 4 ms a "
            "step, in six steps or more, and no other finding may explain it. In the forward phase it must also take "
            "twice as long as the backward pass. Training time runs from the fourth step to the last, without "
            "profiled steps and compiling."
        ),
        advice="Run it less often, make it cheaper, or move it to another process.",
    ),
    Explanation(
        "busy_thread",
        meaning=(
            "Another thread of the job takes the GIL or a core from training. The finding names that thread's line."
        ),
        method=(
            "The time in which the training thread could not run is held against the time in which the job's other "
            "Python threads did. It takes 25% of the training time."
        ),
        advice="Move the thread's work to another process, or let it sleep while it has none.",
    ),
    Explanation(
        "slow_step",
        meaning=(
            "A step paused. Garbage collection and a slow checkpoint are named as such, and pauses at one line make "
            "one finding. Compiling is left to the plugin compile."
        ),
        method=(
            "A step that is overdue is sampled densely, and compared with the twelve on either side. The pause has to "
            "last for the option min_pause, by default 0.25 s, and to double the step. Inside torch or a trainer it "
            "has to be three times as long, or to keep coming. A checkpoint or the start of an epoch has to take four "
            "times as long as the others. The first three steps and profiled steps are not judged."
        ),
        advice="Move the work at that line out of the loop or into the background, or do it less often.",
    ),
    Explanation(
        "slowdown",
        meaning=(
            "Steps, or validations, have become slower than they were. The finding says from which step, and whether "
            "it jumped or crept."
        ),
        method=(
            "Recent steps are compared with earlier ones, phase by phase and line by line, without the time spent "
            "waiting for a core. It takes steps that are 25% longer because of one line of yours, 75% because of one "
            "phase, or three times as long throughout. A device's own work has to grow by 25%, and validations have "
            "to double."
        ),
        advice=(
            "Look for something that grows with each step and that the named line goes through, such as a list, a "
            "graph or a cache."
        ),
    ),
    Explanation(
        "straggler",
        meaning=(
            "One rank holds up the others in every step. If it is another in each step, as with uneven sequence "
            "lengths, no rank is named. In a pipeline, it may be a stage that has more to do than the others."
        ),
        method=(
            "Ranks post where their time goes, and rank 0 compares them. It takes a delay of 4 ms and 15% of the step "
            "at one line, or 60% more work throughout. One that moves from rank to rank has to take 2 ms more than "
            "15%. Ranks are compared only with those that run the same stages. A stage is named if even stages would "
            "save 15% of a step."
        ),
        advice=(
            "Look at the line that the slow rank spends its extra time on. If the delay moves, give all ranks batches "
            "of about the same length. If it is a stage, move layers from it to the others."
        ),
    ),
    Explanation(
        "cpu_starved",
        meaning="The job was kept from running, by a CPU quota or a suspension. No line of yours is to blame.",
        method=(
            "The cgroup's counters have to show throttling for 20% of the time. A suspension is a stretch in which no "
            "thread ran. Together they have to last over three times the option min_pause."
        ),
        advice=(
            "Raise the container's CPU limit, or use fewer threads and workers. After a suspension, ask what stopped "
            "the process."
        ),
    ),
    Explanation(
        "memory_leak",
        meaning=(
            "Memory grows steadily on the host, in DataLoader workers or on the GPU. The finding says how long is "
            "left, what keeps the memory and which line adds to it."
        ),
        method=(
            "Growth is steady if each quarter of ten or more steps adds at least half as much as the usual quarter. "
            "It takes 20 MB if a variable or a line explains it, and up to 300 MB if none does. A buffer that is "
            "filling to a known bound is no leak, and the finding is withdrawn if growth levels off. While the job "
            "runs, growth is announced once it has outlasted an epoch, or has taken more than is left. Memory that "
            "rises by 20 MB with each of several trials counts too, if its owner is found."
        ),
        advice=(
            "Keep numbers and not tensors, with item() or detach(), and empty the container that the finding names. "
            "For workers, keep the dataset in arrays and not in lists of Python objects."
        ),
    ),
    Explanation(
        "memory_spike",
        meaning=(
            "Host memory rose far above its usual level for a while, which may be what decides how much the job needs."
        ),
        method=(
            "Each stage's and step's peak is recorded. It takes twice the usual peak of a step, and 300 MB more. Half "
            "that rise will do in an evaluation whose first batches build autograd's graph and make no backward pass."
        ),
        advice=(
            "Have the named line work in pieces. In validation, reduce each batch's outputs at once and do not gather "
            "them all."
        ),
    ),
    Explanation(
        "resource_limit",
        meaning=(
            "Open files, shared memory or a local disk are growing towards their limit. For files, the finding names "
            "the commonest kind, and the line that opens them."
        ),
        method=(
            "It takes steady growth of 100 files or 20 MB, with a limit that is less than ten times as far, or a day "
            "away after a trend of five minutes."
        ),
        advice="Close or free what the finding names. For checkpoints, keep only the last few.",
    ),
    Explanation(
        "non_finite_loss",
        meaning=(
            "The loss of a training batch was NaN or infinite. With the plugin numerics, its finding takes this one's "
            "place."
        ),
        method="The loss of every batch is read, and ranks compare who had it first.",
        advice=(
            "Check the batches of that step and the one before, and the learning rate. Install fkat-numerics to find "
            "the cause."
        ),
    ),
]
