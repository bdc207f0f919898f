"""stable-baselines3: SAC steers a point home, with a replay buffer, target networks and three optimizers."""

import gymnasium
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from corpus.support.truth import at_steps, state_truth

losses = {"actor_loss": {}, "critic_loss": {}, "ent_coef_loss": {}}


class Homing(gymnasium.Env):
    """A point in a square loses its distance from the centre at each move."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2).astype("float32")
        return self.position, {}

    def step(self, action):
        self.position = np.clip(self.position + 0.2 * action, -1, 1)
        return self.position, -float(np.linalg.norm(self.position)), False, False, {}


class KeepLosses(BaseCallback):
    def _on_step(self):
        self.keep_losses()
        return True

    def _on_training_end(self):
        self.keep_losses()

    def keep_losses(self):
        logged = self.logger.name_to_value
        if "train/n_updates" in logged:
            for name, by_step in losses.items():
                by_step[logged["train/n_updates"]] = logged[f"train/{name}"]


def make_environment():
    return Monitor(gymnasium.wrappers.TimeLimit(Homing(), max_episode_steps=25))


model = SAC(
    "MlpPolicy",
    make_environment(),
    learning_rate=2e-3,
    buffer_size=10_000,
    batch_size=128,
    gamma=0.9,
    policy_kwargs={"net_arch": [64, 64]},
    seed=0,
    device="cpu",
    verbose=1,
)
model.learn(1500, callback=KeepLosses(), log_interval=10)

reward, _ = evaluate_policy(model, make_environment())
print(f"reward {reward:.1f}")
state_truth(
    steps=model._n_updates,
    losses={name: at_steps(by_step) for name, by_step in losses.items()},
    learned=reward > -5,
)
