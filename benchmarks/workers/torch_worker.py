"""The peers: diffusers' DiT, U-Net and VAE, transformers' DINOv2 and torch-fidelity's Inception.

All have fused attention, channels-last convolutions and, on a GPU, cuDNN's autotuner.
"""

import copy
import itertools
import math
import sys
import types
from unittest import mock

import torch
from protocol import CLASS_COUNT, MATMUL_SHAPES, serve_requests
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

IS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if IS_GPU else "cpu"
# The small U-Nets move patches of 2×2 pixels into the channels.
SHAPES = {
    "dit": (4, 32, 32),
    "unet": (3, 32, 32),
    "quickstart": (4, 14, 14),
    "cifar10_small": (12, 16, 16),
}
SMALL_UNET_WIDTHS = {"quickstart": (32, 32), "cifar10_small": (48, 48, 96)}


def create_velocity_network(name):
    import diffusers

    if name == "dit":
        return diffusers.DiTTransformer2DModel(
            num_attention_heads=12,
            attention_head_dim=64,
            num_layers=12,
            num_embeds_ada_norm=CLASS_COUNT,
        )
    down, up = "ResnetDownsampleBlock2D", "ResnetUpsampleBlock2D"
    if widths := SMALL_UNET_WIDTHS.get(name):
        return diffusers.UNet2DModel(
            in_channels=SHAPES[name][0],
            out_channels=SHAPES[name][0],
            block_out_channels=widths,
            down_block_types=[down] * len(widths),
            up_block_types=[up] * len(widths),
            layers_per_block=1,
            downsample_type="resnet",
            upsample_type="resnet",
            resnet_time_scale_shift="scale_shift",
            attention_head_dim=widths[-1],
            norm_num_groups=widths[0] // 4,
            num_class_embeds=CLASS_COUNT + 1,
        )
    return diffusers.UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        down_block_types=[down, "AttnDownBlock2D", down, down],
        up_block_types=[up, up, "AttnUpBlock2D", up],
        downsample_type="resnet",
        upsample_type="resnet",
        resnet_time_scale_shift="scale_shift",
        attention_head_dim=64,
        dropout=0.1,
        num_class_embeds=CLASS_COUNT + 1,
    )


def create_inception():
    # torch-fidelity imports torchvision for other networks, and downloads its weights.
    vision = types.SimpleNamespace(CIFAR10=object, CIFAR100=object, STL10=object)
    mock_modules = dict.fromkeys(["", ".transforms", ".transforms.functional"], mock.Mock())
    mock_modules = {
        f"torchvision{name}": x for name, x in (mock_modules | {".datasets": vision}).items()
    }
    sys.modules.update(mock_modules)
    from torch_fidelity import feature_extractor_inceptionv3 as module

    for name in mock_modules:
        del sys.modules[name]
    with (
        mock.patch.object(module, "load_state_dict_from_url"),
        mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        return module.FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"])


def put_on_device(value, dtype="float32"):
    is_module = isinstance(value, torch.nn.Module)
    layout = torch.channels_last if is_module or value.ndim == 4 else torch.preserve_format
    move = torch.nn.Module.to if is_module else torch.Tensor.to  # diffusers' own `to` warns
    return move(value, DEVICE, getattr(torch, dtype), memory_format=layout)


def count_flops(network, *inputs):
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(*inputs)
    return counter.get_total_flops()


def count_velocity_flops(network, name, dtype="float32"):
    zero = torch.zeros(1, device=DEVICE)
    return count_flops(
        network, put_on_device(torch.randn(1, *SHAPES[name]), dtype), zero, zero.long()
    )


def prepare_matmul(dtype):
    rows, depth, columns = MATMUL_SHAPES[IS_GPU]
    a, b = (
        put_on_device(torch.randn(rows, depth), dtype),
        put_on_device(torch.randn(columns, depth), dtype),
    )
    flop_count = 2 * rows * depth * columns

    def run_steps(steps):
        for _ in range(steps):
            c = a @ b.T
        c[0, 0].item()
        return steps * flop_count, {}

    return {"flops": flop_count, "description": f"PyTorch {torch.__version__}"}, run_steps


def prepare_sampling(network, batch_size, dtype, compiled):
    module = put_on_device(create_velocity_network(network).eval(), dtype)
    metadata = {
        "flops": count_velocity_flops(module, network, dtype),
        "warm_up_steps": 3 if compiled else 1,
    }
    # CUDA graphs remove the cost of launching each kernel, which dominates at a small batch size.
    module = torch.compile(module, mode="reduce-overhead", disable=not compiled)
    labels = torch.arange(batch_size, device=DEVICE) % CLASS_COUNT
    labels = torch.cat([labels, torch.full_like(labels, CLASS_COUNT)])

    @torch.inference_mode()
    def run_steps(steps):
        x = put_on_device(torch.randn(batch_size, *SHAPES[network], device=DEVICE))
        for step in range(steps):
            t = torch.full((2 * batch_size,), step / steps, device=DEVICE)
            v_y, v_null = module(put_on_device(torch.cat([x, x]), dtype), t, labels).sample.chunk(2)
            x += torch.lerp(v_null, v_y, 2.0) / steps
        x.cpu()
        return batch_size, {"passes": 2 * steps}

    return metadata, run_steps


def prepare_training(network, batch_size, dtype, compiled):
    module = put_on_device(create_velocity_network(network))
    metadata = {"flops": count_velocity_flops(module, network), "warm_up_steps": 1}
    ema, params = copy.deepcopy(list(module.parameters())), list(module.parameters())
    update_ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9999)
    optimizer = torch.optim.AdamW(params, 1e-4, weight_decay=0, fused=True)
    module = torch.compile(module, disable=not compiled)
    data = torch.randn(4096, *SHAPES[network]), torch.arange(4096) % CLASS_COUNT
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*data), batch_size, True, drop_last=True, pin_memory=IS_GPU
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def run_steps(steps):
        for batch in itertools.islice(batches, steps):
            x_1, labels = (x.to(DEVICE, non_blocking=True) for x in batch)
            z, t = torch.randn_like(x_1), torch.rand(batch_size, device=DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
                v = module(
                    put_on_device(torch.lerp(z, x_1, t[:, None, None, None])), t, labels
                ).sample
            loss = torch.nn.functional.mse_loss(v.float(), x_1 - z)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            update_ema(ema, params, None)
        assert math.isfinite(loss.item())
        return steps * batch_size, {"passes": 3}

    return metadata, run_steps


def prepare_repeated_calls(function, inputs, compiled):
    metadata = {"flops": count_flops(function, inputs[:1].to(DEVICE)), "warm_up_steps": 1}
    function = torch.compile(function, disable=not compiled)

    @torch.inference_mode()
    def run_steps(steps):
        for _ in range(steps):
            function(inputs.to(DEVICE)).cpu()
        return steps * len(inputs), {"passes": 1}

    return metadata, run_steps


def prepare_decoding(network, batch_size, dtype, compiled):
    import diffusers

    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    vae = put_on_device(vae.eval(), dtype)

    def decode_to_pixels(latents):
        x = vae.decoder(vae.post_quant_conv(put_on_device(latents, dtype))).float()
        return (127.5 * x + 128).clamp(0, 255).byte()

    return prepare_repeated_calls(decode_to_pixels, torch.randn(batch_size, 4, 32, 32), compiled)


def prepare_features(network, batch_size, dtype, compiled):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    images = torch.randint(256, (batch_size, 3, 224, 224), dtype=torch.uint8)
    if network == "inception":
        inception = put_on_device(create_inception().eval())
        return prepare_repeated_calls(lambda x: inception(x)[0], images, compiled)
    import transformers

    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=224)
    dinov2 = put_on_device(transformers.Dinov2Model(config).eval())
    return prepare_repeated_calls(lambda x: dinov2(x / 255).pooler_output, images, compiled)


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    workloads = {
        "matmul": prepare_matmul,
        "sample": prepare_sampling,
        "flow_map": prepare_sampling,
        "train": prepare_training,
        "decode": prepare_decoding,
        "features": prepare_features,
    }
    serve_requests(workloads, torch.cuda.max_memory_allocated if IS_GPU else lambda: None)
