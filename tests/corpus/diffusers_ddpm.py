"""diffusers: a U-Net learns to denoise digits, with an average of its weights, and then draws some.

It runs for minutes, and so the drawing is long too. The library leaves the loop to its user and Accelerate.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel
from torch.nn import functional
from torch.utils.data import DataLoader

from corpus.support.data import digits
from corpus.support.truth import every_step, length, state_truth

EPOCHS = length(full=60, short=4)
PICTURES_TO_DRAW = length(full=256, short=4)

set_seed(0)
pictures = torch.from_numpy(digits()[0]).view(-1, 1, 8, 8) * 2 - 1
loader = DataLoader(pictures, batch_size=32, shuffle=True)
unet = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(16, 32),
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
    norm_num_groups=8,
)
noise_schedule = DDPMScheduler(beta_schedule="squaredcos_cap_v2")
average = EMAModel(unet.parameters(), decay=0.99)
optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
rate_schedule = get_cosine_schedule_with_warmup(optimizer, 20, EPOCHS * len(loader))
accelerator = Accelerator(cpu=True)
unet, optimizer, loader, rate_schedule = accelerator.prepare(unet, optimizer, loader, rate_schedule)

losses = []
for epoch in range(EPOCHS):
    for clean in loader:
        noise = torch.randn_like(clean)
        times = torch.randint(noise_schedule.config.num_train_timesteps, (len(clean),))
        guessed_noise = unet(noise_schedule.add_noise(clean, noise, times), times).sample
        loss = functional.mse_loss(guessed_noise, noise)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        rate_schedule.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
        losses.append(loss.item())
    print(f"epoch {epoch}: loss {losses[-1]:.4f}")

average.copy_to(unet.parameters())
pipeline = DDPMPipeline(accelerator.unwrap_model(unet).eval(), noise_schedule)
pipeline.save_pretrained("ddpm")
drawn = pipeline(batch_size=PICTURES_TO_DRAW, output_type="np").images
torch.save(torch.from_numpy(drawn), "drawn.pt")

state_truth(steps=average.optimization_step, losses={"loss": every_step(losses)}, learned=losses[-1] < losses[0] / 3)
