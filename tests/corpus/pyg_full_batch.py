"""PyTorch Geometric: a GCN labels the nodes of one graph, in full batches. The library leaves the loop to its user."""

import torch
from torch.nn import functional
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.nn import GCN
from torch_geometric.transforms import RandomNodeSplit
from torch_geometric.utils import stochastic_blockmodel_graph

from corpus.support.truth import every_step, state_truth

COMMUNITIES = 5
MEMBERS = 400

seed_everything(0)
labels = torch.arange(COMMUNITIES).repeat_interleave(MEMBERS)
edges = stochastic_blockmodel_graph([MEMBERS] * COMMUNITIES, 0.001 + 0.01 * torch.eye(COMMUNITIES))
features = 0.2 * torch.randn(COMMUNITIES, 64)[labels] + torch.randn(len(labels), 64)
graph = RandomNodeSplit(num_val=0.2, num_test=0.2)(Data(x=features, edge_index=edges, y=labels))

model = GCN(64, 64, num_layers=2, out_channels=COMMUNITIES, dropout=0.5, cached=True)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, weight_decay=5e-4)


@torch.no_grad()
def accuracy_on(mask):
    model.eval()
    guesses = model(graph.x, graph.edge_index).argmax(dim=1)
    return (guesses[mask] == graph.y[mask]).float().mean().item()


losses = []
for epoch in range(1, 601):
    model.train()
    optimizer.zero_grad()
    scores = model(graph.x, graph.edge_index)
    loss = functional.cross_entropy(scores[graph.train_mask], graph.y[graph.train_mask])
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if epoch % 20 == 0:
        print(f"epoch {epoch}: loss {losses[-1]:.4f}, validation accuracy {accuracy_on(graph.val_mask):.3f}")

state_truth(steps=len(losses), losses={"loss": every_step(losses)}, learned=accuracy_on(graph.test_mask) > 0.8)
