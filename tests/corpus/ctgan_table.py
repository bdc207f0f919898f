"""CTGAN: a Wasserstein GAN with a gradient penalty learns a table, and is then sampled."""

from ctgan import CTGAN

from corpus.support.data import customers
from corpus.support.truth import at_steps, state_truth

BATCH_SIZE = 200

table = customers(2000)
synthesizer = CTGAN(
    embedding_dim=32,
    generator_dim=(64, 64),
    discriminator_dim=(64, 64),
    generator_lr=1e-3,
    discriminator_lr=1e-3,
    batch_size=BATCH_SIZE,
    epochs=80,
    enable_gpu=False,
    verbose=True,
)
synthesizer.set_random_state(0)
synthesizer.fit(table, discrete_columns=["plan", "leaves"])

spending = synthesizer.sample(2000).groupby("plan")["spending"].mean()
print(spending)

# CTGAN counts no steps. It logs the losses of each epoch's last batch.
log = synthesizer.loss_values
last_steps = (log["Epoch"] + 1) * (len(table) // BATCH_SIZE)
state_truth(
    steps=last_steps.max(),
    losses={
        "generator": at_steps(dict(zip(last_steps, log["Generator Loss"], strict=True))),
        "discriminator": at_steps(dict(zip(last_steps, log["Discriminator Loss"], strict=True))),
    },
    learned=spending["premium"] > spending["free"] + 30,
)
