"""Fine-tunes distilgpt2 on Python's own manual under Lightning, then tests it. It knows nothing of fkat.

fkat run finetune.py --devices 2
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(NAME).train()

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens).loss

    def test_step(self, tokens: torch.Tensor) -> None:
        self.log("test_loss", self.model(tokens, labels=tokens).loss, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5, fused=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    text = "\n".join(topics[name] for name in sorted(topics))[:100_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    samples = tokens.unfold(0, arguments.length, arguments.length)

    model = LanguageModel()
    trainer = lightning.Trainer(
        devices=arguments.devices, max_steps=arguments.steps, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(samples[8:], batch_size=2, shuffle=True))
    trainer.test(model, DataLoader(samples[:8], batch_size=2))

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy())
    trainer.print(f"weights {digest.hexdigest()}")


if __name__ == "__main__":
    main()
