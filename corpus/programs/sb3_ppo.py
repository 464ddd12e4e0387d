"""Stable-Baselines3: PPO on CartPole."""

from common import LENGTH, training
from stable_baselines3 import PPO

with training() as trained:
    trained.append(
        PPO("MlpPolicy", "CartPole-v1", n_steps=1024, seed=0).learn(6144 * LENGTH).policy
    )
