"""Detection of bfloat16 support."""

from types import SimpleNamespace

import pytest

from pguide_jax.runtime.precision import has_bfloat16


@pytest.mark.parametrize(
    ("platform", "capability", "flags", "expected"),
    [
        ("gpu", "7.5", None, False),
        ("gpu", "8.9", None, True),
        ("gpu", "12.0", None, True),
        ("tpu", None, None, True),
        ("cpu", None, "avx2 avx512f avx512_bf16", True),
        ("cpu", None, "avx2 avx512f", False),
        ("cpu", None, None, False),
    ],
)
def test_has_bfloat16_detects_native_support(tmp_path, platform, capability, flags, expected):
    if flags:
        (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert has_bfloat16(device, tmp_path / "cpuinfo") == expected
