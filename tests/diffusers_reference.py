"""Reference outputs from diffusers. Run this file to rewrite the fixtures in `FIXTURES`."""

from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent / "pretrained/diffusers_fixtures"
TIMESTEPS = np.array([700, 500, 300, 100])


def compute_reference(network, scheduler, x_tau, timesteps, labels=None):
    """Return x_t, t and the velocity that `network` implies at the NHWC states `x_tau`."""
    import torch

    inputs = [torch.tensor(x_tau).permute(0, 3, 1, 2), torch.tensor(timesteps)]
    if labels is not None:
        inputs.append(torch.tensor(labels))
    with torch.no_grad():
        output = network.eval()(*inputs).sample.permute(0, 2, 3, 1).double().numpy()
    output = output[..., : x_tau.shape[-1]]
    signal_variance = scheduler.alphas_cumprod.double().numpy()[timesteps, None, None, None]
    a, b = np.sqrt(signal_variance), np.sqrt(1 - signal_variance)
    x_1 = {
        "epsilon": (x_tau - b * output) / a,
        "v_prediction": a * x_tau - b * output,
        "sample": output,
    }[scheduler.config.prediction_type]
    noise = (x_tau - a * x_1) / b
    return (
        (x_tau / (a + b)).astype(np.float32),
        (a / (a + b)).ravel().astype(np.float32),
        x_1 - noise,
    )


def write_fixture(name, component, network, scheduler, shape):
    """Save a pipeline of three classes and a null label, with its outputs for all four labels."""
    network.save_pretrained(FIXTURES / name / component)
    scheduler.save_pretrained(FIXTURES / name / "scheduler")
    x_tau, labels = np.random.default_rng(0).standard_normal((4, *shape), np.float32), np.arange(4)
    x, t, velocity = compute_reference(network, scheduler, x_tau, TIMESTEPS, labels)
    np.savez(FIXTURES / f"{name}.npz", x=x, t=t, labels=labels, velocity=velocity)


def write_fixtures():
    import diffusers
    import torch

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=(8, 4),
        out_channels=6,
        block_out_channels=(8, 12),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=4,
        norm_num_groups=2,
        resnet_time_scale_shift="scale_shift",
        time_embedding_dim=8,
        num_class_embeds=4,
    )
    with torch.no_grad():
        for parameter in unet.parameters():  # The norms are initialized to the identity.
            parameter += 0.05 * torch.randn_like(parameter)
    scheduler = diffusers.DDIMScheduler(
        beta_schedule="scaled_linear", beta_start=0.001, prediction_type="v_prediction"
    )
    write_fixture("unet", "unet", unet, scheduler, (8, 4, 3))

    dit = diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=3,
        out_channels=6,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=3,
    )
    scheduler = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")
    write_fixture("dit", "transformer", dit, scheduler, (8, 8, 3))

    # As in facebook/DiT-XL-2-256, the blocks have equal embeddings.
    first, second = (block.norm1.emb for block in dit.transformer_blocks)
    second.load_state_dict(first.state_dict())
    write_fixture("tied_dit", "transformer", dit, diffusers.DDIMScheduler(), (8, 8, 3))


if __name__ == "__main__":
    write_fixtures()
