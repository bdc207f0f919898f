"""stable-baselines3: PPO at its defaults balances a pole, in rollouts and rounds of updates. It runs for minutes."""

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from corpus.support.truth import at_steps, length, state_truth, updates_made_by

losses = {}


class KeepLosses(BaseCallback):
    """PPO logs the loss of each round's last update. Its `n_updates` counts epochs, so the optimizer is asked."""

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        self.keep_loss()

    def _on_training_end(self):
        self.keep_loss()

    def keep_loss(self):
        if "train/loss" in self.logger.name_to_value:
            losses[updates_made_by(self.model.policy.optimizer)] = self.logger.name_to_value["train/loss"]


model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu", verbose=1)
model.learn(length(full=200_000, short=14_000), callback=KeepLosses())
model.save("ppo")

reward, _ = evaluate_policy(model, make_vec_env("CartPole-v1", seed=1), n_eval_episodes=5)
print(f"reward {reward:.0f}")
state_truth(steps=updates_made_by(model.policy.optimizer), losses={"loss": at_steps(losses)}, learned=reward > 150)
