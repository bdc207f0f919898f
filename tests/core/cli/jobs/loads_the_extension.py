"""An IPython shell that loads the extension before it imports torch."""

from IPython.core.interactiveshell import InteractiveShell

TRAIN = """
import torch

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(1)).backward()
    optimizer.step()
"""

shell = InteractiveShell.instance()
shell.run_cell("%load_ext fkat_core").raise_error()
shell.run_cell(TRAIN).raise_error()
