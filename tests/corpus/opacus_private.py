"""Opacus: private SGD on batches of random size, in parts. Its optimizer skips the update until a batch is whole."""

import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from corpus.support.data import digits
from corpus.support.truth import every_step, state_truth

torch.manual_seed(0)
train_pixels, test_pixels, train_labels, test_labels = map(torch.from_numpy, digits())
model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
engine = PrivacyEngine(accountant="rdp")
model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.3),
    data_loader=DataLoader(TensorDataset(train_pixels, train_labels), batch_size=128),
    noise_multiplier=1.5,
    max_grad_norm=1.0,
)


def steps_so_far():
    return sum(steps for _, _, steps in engine.accountant.history)


losses = []
part_losses = []
for epoch in range(50):
    with BatchMemoryManager(data_loader=loader, max_physical_batch_size=64, optimizer=optimizer) as parts:
        for pixels, labels in parts:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
            optimizer.step()
            part_losses.append(loss.item())
            if steps_so_far() > len(losses):
                losses.append(sum(part_losses) / len(part_losses))
                part_losses.clear()
    print(f"epoch {epoch}: loss {losses[-1]:.4f}")

model.eval()
with torch.no_grad():
    accuracy = (model(test_pixels).argmax(dim=1) == test_labels).float().mean().item()
print(f"accuracy {accuracy:.3f} at epsilon {engine.get_epsilon(delta=1e-4):.1f}")
state_truth(steps=steps_so_far(), losses={"loss": every_step(losses)}, learned=accuracy > 0.85)
