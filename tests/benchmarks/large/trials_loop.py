"""A search of 200 short trials in a plain loop, each with a new model and optimizer."""

import small
import torch

training = small.loader(20, shuffle=True)
validation = small.loader(2)
for rate in torch.logspace(-4, -2, 200).tolist():
    model = small.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for batch in training:
        small.take_step(model, optimizer, batch)
    print(rate, small.validate(model, validation))
