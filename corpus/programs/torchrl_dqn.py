"""TorchRL: DQN with its environment, replay buffer, loss and soft target update."""

import torch
from common import LENGTH, training
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

with training() as trained:
    world = GymEnv("CartPole-v1")
    world.set_seed(0)
    policy = QValueActor(MLP(4, 2, num_cells=[256, 256]), spec=world.action_spec)
    objective = DQNLoss(policy, action_space=world.action_spec)
    target = SoftUpdate(objective, eps=0.99)
    optimizer = torch.optim.Adam(objective.parameters())
    buffer = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=256)
    for _ in range(30 * LENGTH):
        with torch.no_grad():
            buffer.extend(world.rollout(50, policy, break_when_any_done=False))
        for _ in range(20):
            objective(buffer.sample())["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            target.step()
    trained.append(policy)
