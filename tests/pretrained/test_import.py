"""The `import` command, for LFM and SiT checkpoints."""

import argparse
import os

import numpy as np
import pytest
from external_checkpoints import create_dit_state, create_unet_state, write_vae
from helpers import assert_trees_equal
from safetensors.numpy import save_file

import pguide_jax
from pguide_jax import PGuideError
from pguide_jax.main import main
from pguide_jax.pretrained.vae_loading import STABLE_DIFFUSION


@pytest.fixture
def import_state(tmp_path):
    def import_state(state, format, **options):
        save_file(state, tmp_path / "model.safetensors")
        out = tmp_path / f"export{len(list(tmp_path.iterdir()))}"
        pguide_jax.import_checkpoint(tmp_path / "model.safetensors", format, out, **options)
        return pguide_jax.load(out, precision="float32")

    return import_state


def create_import_flags(checkpoint, format):
    return ["import", f"--checkpoint={checkpoint}", f"--format={format}", f"--out={checkpoint}.out"]


def create_inputs(model):
    x = np.random.default_rng(0).normal(size=(3, *model.spec.shape)).astype(np.float32)
    return x, np.float32([0, 0.3, 1]), [0, 1, model.num_classes]


@pytest.mark.parametrize(
    ("sizes", "heads"),
    [
        ({"width": 128, "depth": 11, "patch": 4, "side": 12}, 2),
        ({"width": 1152, "depth": 1, "patch": 2, "side": 4}, 16),
    ],
)
def test_the_dit_architecture_is_inferred_from_the_tensors(import_state, sizes, heads):
    spec = import_state(create_dit_state(**sizes, outputs=2), "sit").spec
    architecture = spec.architecture
    assert (
        architecture.width,
        architecture.depth,
        architecture.patch_size,
        spec.shape[0],
    ) == tuple(sizes.values())
    assert (architecture.heads, len(spec.class_names), spec.latents) == (heads, 3, STABLE_DIFFUSION)


@pytest.mark.parametrize(
    ("width", "multipliers", "blocks", "attention_at", "classes"),
    [(16, (2, 4, 6), 2, (8, 4), 7), (16, (1, 2), 1, (), 0)],
)
def test_the_unet_architecture_is_inferred_from_the_tensors(
    import_state, width, multipliers, blocks, attention_at, classes
):
    model = import_state(
        create_unet_state(width, multipliers, blocks, attention_at, 16, classes), "lfm"
    )
    architecture = model.spec.architecture
    assert (architecture.width, architecture.multipliers) == (width, multipliers)
    assert (architecture.blocks, architecture.attention_at) == (blocks, attention_at)
    assert (model.num_classes, model.spec.shape) == (classes or 1, (16, 16, 4))


def test_lfm_time_and_velocity_are_reversed(import_state):
    forward, backward = (import_state(create_dit_state(), format) for format in ("sit", "lfm"))
    x, t, labels = create_inputs(forward)
    assert np.abs(forward.velocity(x, t, labels) - forward.velocity(x, 1 - t, labels)).max() > 0.01
    np.testing.assert_allclose(
        backward.velocity(x, t, labels), -forward.velocity(x, 1 - t, labels), atol=1e-5
    )


def test_class_names_are_read_and_determine_that_there_is_no_null_label(import_state, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffchat\r\nçà et là \r\ndog\r\n\r\n".encode())
    model = import_state(
        create_dit_state(label_count=3, channels=3), "lfm", class_names=tmp_path / "names.txt"
    )
    assert model.class_names == ["chat", "çà et là", "dog"]
    assert model.sample(["dog"], steps=1).shape == (1, 8, 8, 3)
    with pytest.raises(PGuideError, match="w_cfg"):
        model.sample(["dog"], w_cfg=2)


def test_an_import_samples_through_its_vae(import_state, tmp_path):
    model = import_state(create_dit_state(), "sit", vae=write_vae(tmp_path / "vae"))
    assert model.sample([0, 2], steps=2, w_cfg=1.5).shape == (2, 16, 16, 3)


@pytest.mark.parametrize(
    ("state", "flags", "expected_text"),
    [
        (create_dit_state(outputs=2), ["lfm"], "final_layer"),
        ({f"module.{k}": x for k, x in create_dit_state().items()}, ["sit"], "LFM"),
        (create_unet_state(16, (1,), 1, (), 4, 2), ["sit"], "map_layer0"),
        ({"conv1.weight": np.zeros(1)}, ["lfm"], "conv1.weight"),
        (
            create_dit_state() | {"adapter.0.bias": np.zeros(1)},
            ["sit"],
            "unexpected tensors: adapter.0.bias",
        ),
        (create_dit_state() | {"blocks.0.mlp.fc1.bias": np.zeros(9)}, ["sit"], "mlp.fc1.bias (9,)"),
        (
            {k: x for k, x in create_dit_state().items() if "fc2" not in k},
            ["sit"],
            "block_0.mlp_out",
        ),
        ({k: x for k, x in create_dit_state().items() if "pos_" not in k}, ["sit"], "pos_embed"),
        (create_dit_state() | {"pos_embed": np.ones((1, 16, 64))}, ["sit"], "pos_embed"),
        (
            create_dit_state() | {"blocks.0.attn.proj.bias": np.full(64, np.nan)},
            ["sit"],
            "blocks.0.attn.proj.bias",
        ),
        (create_dit_state(width=48), ["sit"], "--heads"),
        (create_dit_state(channels=16), ["sit"], "--vae"),
        (create_dit_state(), ["sit", "--num_classes=9"], "--num_classes"),
    ],
)
def test_an_invalid_checkpoint_is_rejected_with_the_tensor_or_flag_name(
    assert_rejected, tmp_path, state, flags, expected_text
):
    save_file(state, tmp_path / "a.safetensors")
    assert_rejected(
        [*create_import_flags(tmp_path / "a.safetensors", flags[0]), *flags[1:]], expected_text
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm_dit", "lfm_unet", "sit"])
def test_imported_velocities_match_the_original_implementations(reference_data, tmp_path, name):
    (tmp_path / "a.pth").symlink_to(reference_data / f"checkpoints/{name}.pth")
    assert main(create_import_flags(tmp_path / "a.pth", name[:3])) == 0
    model = pguide_jax.load(tmp_path / "a.pth.out", precision="float32")
    reference = np.load(reference_data / f"checkpoints/{name}.npz")
    for labels, key in (
        (reference["labels"], "velocity"),
        (0 * reference["labels"] + 5, "null_velocity"),
    ):
        error = model.velocity(reference["x"], reference["t"], labels) - reference[key]
        assert np.linalg.norm(error) < 1e-4 * np.linalg.norm(reference[key])


@pytest.mark.slow
def test_the_ema_weights_of_a_training_checkpoint_are_imported(
    import_state, assert_rejected, tmp_path
):
    import torch

    state = {k: torch.tensor(x).bfloat16() for k, x in create_dit_state(outputs=2).items()}
    flags = argparse.Namespace(path_type="Linear", prediction="velocity")
    content = {
        "model": {k: 0 * x for k, x in state.items()},
        "ema": state,
        "opt": {},
        "args": flags,
    }
    expected = import_state({k: x.float().numpy() for k, x in state.items()}, "sit").weights
    for is_zip in (True, False):
        path = tmp_path / f"{is_zip}.pt"
        torch.save(content, path, _use_new_zipfile_serialization=is_zip)
        assert_rejected(create_import_flags(path, "lfm"), "--format=sit")
        assert main(create_import_flags(path, "sit")) == 0
        assert_trees_equal(pguide_jax.load(f"{path}.out").weights, expected)

    flags.prediction = "score"
    torch.save(content, tmp_path / "score.pt")
    assert_rejected(create_import_flags(tmp_path / "score.pt", "sit"), "prediction=score")
    os.truncate(tmp_path / "score.pt", 5000)
    assert_rejected(create_import_flags(tmp_path / "score.pt", "sit"), str(tmp_path / "score.pt"))


@pytest.mark.slow
def test_a_checkpoint_cannot_run_code(assert_rejected, tmp_path):
    import torch

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"ema": Payload()}, tmp_path / "a.pt")
    assert_rejected(create_import_flags(tmp_path / "a.pt", "sit"), "mkdir")
    assert not (tmp_path / "ran").exists()
