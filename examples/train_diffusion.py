"""Trains a small diffusion transformer by flow matching, to paint stripes in the colour that it is told.

    pip install diffusers
    torchrun --standalone --nproc-per-node 2 examples/train_diffusion.py

To fine-tune a published one, build it from its config on the meta device, and pass its folder as `weights`.
"""

import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel

import stageplan as sp

ROWS, SIDE = 16, 8
positions = torch.cartesian_prod(torch.zeros(1), torch.arange(SIDE).float(), torch.arange(SIDE).float())


def noised_stripes(seed):
    """The model's inputs, and the velocity from each picture to its noise."""
    draws = {"generator": torch.Generator().manual_seed(seed)}
    colours, times = torch.randn(ROWS, 1, 3, **draws), torch.rand(ROWS, **draws)
    pictures, noise = colours * (positions[:, 1:2] % 2), torch.randn(ROWS, SIDE**2, 3, **draws)
    inputs = {
        "hidden_states": pictures.lerp(noise, times[:, None, None]),
        "encoder_hidden_states": colours,
        "pooled_projections": colours[:, 0],
        "timestep": times,
        "img_ids": positions,
        "txt_ids": torch.zeros(1, 3),
    }
    return inputs, noise - pictures


def squared_error(output, velocity):
    return torch.nn.functional.mse_loss(output.sample, velocity)


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


torch.manual_seed(0)
model = FluxTransformer2DModel(
    in_channels=3,
    num_layers=1,
    num_single_layers=2,
    num_attention_heads=2,
    attention_head_dim=16,
    joint_attention_dim=3,
    pooled_projection_dim=3,
    axes_dims_rope=(4, 6, 6),
)
held_out, target = noised_stripes(0)
parallel = sp.parallelize(model, held_out, target=target, loss_fn=squared_error)
optimizer = torch.optim.AdamW(parallel.parameters(), lr=3e-3)

say(parallel.plan)
say(f"Held-out loss before: {parallel.evaluate(held_out, target):.4f}")
for step in range(1, 101):
    loss = parallel.step(*noised_stripes(step))
    parallel.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        say(f"step {step:3}  loss {loss:.4f}")
say(f"Held-out loss after: {parallel.evaluate(held_out, target):.4f}")
parallel.save_pretrained("diffusion-output")
