"""Models, layers and optimizers that count the calls of the methods which they override."""

import torch
from torch import nn

from differential.generated.counting import counting

SPECIAL_METHODS = ("__getattr__", "__hash__", "__eq__", "__len__", "__bool__", "__repr__")
MODULE_METHODS = (
    *("parameters", "named_parameters", "modules", "named_modules", "children", "named_children"),
    *("buffers", "named_buffers", "train", "eval", "state_dict", "extra_repr", "__iter__", "__setattr__"),
    *SPECIAL_METHODS,
)
OPTIMIZER_METHODS = ("step", "zero_grad", "state_dict", "param_groups", *SPECIAL_METHODS)
OPTIMIZERS = (torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad)
# Each keeps the width of 16.
LAYERS = {
    nn.Linear: (16, 16),
    nn.LayerNorm: (16,),
    nn.BatchNorm1d: (16,),
    nn.Dropout: (0.1,),
    nn.PReLU: (),
    nn.Tanh: (),
}


def overriding(plan, label, methods):
    """Chooses most of the methods, and gives the function that makes such a subclass of a class."""
    chosen = plan.some_of(methods, least=len(methods) // 2)
    plan.describe(f"{label} overrides {', '.join(sorted(chosen))}")
    return lambda base, **options: counting(base, label, chosen, **options)


def layers(plan, label, depth):
    children = []
    for index in range(plan.random.randint(1, 3)):
        if depth and plan.chance(0.4):
            children.append(layers(plan, f"{label}_{index}", depth - 1))
            continue
        base = plan.random.choice(list(LAYERS))
        subclass = overriding(plan, f"{label}_{index}_{base.__name__}", MODULE_METHODS)
        children.append(subclass(base)(*LAYERS[base]))
    if plan.chance(0.3):
        plan.describe(f"{label} uses its first layer twice")
        children.append(children[0])
    return overriding(plan, label, MODULE_METHODS)(nn.Sequential)(*children)


def with_property(base):
    """As the optimizers that wrap another one have."""

    class Optimizer(base):
        @property
        def param_groups(self):
            return self.groups

        @param_groups.setter
        def param_groups(self, groups):
            self.groups = groups

    return Optimizer


def generate(plan):
    plan.layers = nn.Sequential(layers(plan, "layers", depth=2), nn.Linear(16, 1))

    subclass_model = overriding(plan, "model", MODULE_METHODS)
    # The trainers need a hash, and torch needs one of every module but the outermost.
    hashable = plan.bridge != "loop" or plan.chance(0.5)
    if not hashable:
        plan.describe("model has no hash")
    plan.subclass_model = lambda base: subclass_model(base, hashable=hashable)

    base = plan.random.choice(OPTIMIZERS) if plan.side_branch is None else plan.optimizer_class
    plan.describe(f"optimizer is {base.__name__}")
    if plan.chance(0.5):
        plan.describe("optimizer has param_groups as a property")
        base = with_property(base)
    plan.optimizer_class = overriding(plan, "optimizer", OPTIMIZER_METHODS)(base)
