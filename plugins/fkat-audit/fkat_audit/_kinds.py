"""What `fkat explain` says of this plugin's findings."""

from fkat_core import Explanation

EXPLANATIONS = [
    Explanation(
        "untrained_parameters",
        meaning="Parameters that should learn do not change.",
        method=(
            "A few values of each weight and gradient are compared from step to step, in the first steps and ever "
            "more rarely after them. The finding says which cause it saw: no optimizer has them, the learning rate "
            "stays at 0, the optimizer never steps or has no gradients when it does, the updates are lost in 16-bit "
            "weights, or a layer's output is detached. "
            "A backbone that is left out of the optimizer, before the layers that are trained, is no finding."
        ),
        advice=(
            "Make the optimizer after the model is complete, and from all of its parameters. If they are meant to "
            "stay as they are, set requires_grad=False, which also saves time and memory."
        ),
    ),
    Explanation(
        "gradients_not_cleared",
        meaning="Gradients add up from step to step, so each update also repeats the earlier ones.",
        method=(
            "A few gradients are read just before each backward pass of an audited step. One that keeps growing over "
            "three updates of its parameter has not been cleared."
        ),
        advice="Call zero_grad() once for each optimizer step, on every optimizer.",
    ),
    Explanation(
        "wrong_mode",
        meaning="Weights are trained while their dropout or batch norm is in eval mode.",
        method=(
            "Each module's mode is noted in audited steps, which also follow a validation and a call of eval() that is "
            "not undone. As eval() is also a way to switch dropout off, there has to be a sign of a mistake: the "
            "layers were trained in train mode before, an evaluation or from_pretrained left them so, or batch norm "
            "has never seen a batch."
        ),
        advice=("Call model.train() after validating, and after from_pretrained, which leaves a model in eval mode."),
    ),
    Explanation(
        "replicas_diverged",
        meaning="The ranks of a data-parallel job no longer have the same weights.",
        method=("Each rank takes a digest of a few values of its weights at the same steps, and rank 0 compares them."),
        advice=(
            "Call the DistributedDataParallel wrapper and not the module inside it, and make each update on every rank."
        ),
    ),
    Explanation(
        "duplicate_data",
        meaning="The job sees the same data more often than it should.",
        method="Digests of batches are compared between ranks, between DataLoader workers and between epochs.",
        advice=(
            "Give each rank its own part with a DistributedSampler, and call its set_epoch() in each epoch. Split an "
            "IterableDataset among workers with get_worker_info()."
        ),
    ),
]
