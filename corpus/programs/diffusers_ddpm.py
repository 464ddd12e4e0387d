"""diffusers: a UNet with its noise scheduler and moving average, then sampling."""

import torch
from common import LENGTH, training
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.training_utils import EMAModel

with training() as trained:
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = UNet2DModel(16, block_out_channels=(32, 64), layers_per_block=1, **blocks)
    noising, average = DDPMScheduler(), EMAModel(unet.parameters())
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    schedule = get_cosine_schedule_with_warmup(optimizer, 5, 40 * LENGTH)
    for _ in range(40 * LENGTH):
        images, times = torch.rand(8, 3, 16, 16), torch.randint(1000, (8,))
        noise = torch.randn_like(images)
        guess = unet(noising.add_noise(images, noise, times), times).sample
        torch.nn.functional.mse_loss(guess, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
    DDPMPipeline(unet.eval(), noising)(num_inference_steps=5)
    trained.append(unet)
