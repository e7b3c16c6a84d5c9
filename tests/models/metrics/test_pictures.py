"""CIELAB, PSNR, SSIM and chroma error, against scikit-image."""

import numpy as np
import pytest
import torch
from skimage import color, metrics

from metaloom.models.metrics.pictures import chroma_error, colourfulness, lab_to_rgb, psnr, rgb_to_lab, ssim


def tensor(images):
    return torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2)


@pytest.fixture
def cube():
    """Dense near black, where both curves have a straight part."""
    levels = np.array([*range(0, 30, 2), *range(30, 256, 15)]) / 255
    return np.stack(np.meshgrid(levels, levels, levels), -1)


def test_lab_agrees_both_ways(cube):
    # Its white is 0.005 units of chroma from sRGB's own.
    torch.testing.assert_close(rgb_to_lab(tensor(cube)), tensor(color.rgb2lab(cube)), rtol=0, atol=0.01)
    torch.testing.assert_close(lab_to_rgb(tensor(color.rgb2lab(cube))), tensor(cube), rtol=0, atol=2e-3)
    torch.testing.assert_close(lab_to_rgb(rgb_to_lab(tensor(cube))), tensor(cube), rtol=0, atol=1e-4)


def test_colourfulness_counts_a_mix_of_colours_above_a_tint():
    grey, red, green = [0.5, 0.5, 0.5], [1, 0, 0], [0, 1, 0]
    pictures = tensor(np.array([[[grey, [1, 1, 1]]], [[red, red]], [[red, green]]]))
    expected = [0, 0.3 * np.hypot(255, 127.5), 255 + 0.3 * 127.5]
    assert colourfulness(pictures).tolist() == pytest.approx(expected)


def test_colours_outside_srgb_are_clipped():
    lab = np.array([[[[100, 60, -60], [5, -80, -20], [50, 120, 40.0]]]])
    torch.testing.assert_close(lab_to_rgb(tensor(lab)), tensor(color.lab2rgb(lab)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_metrics_agree_for_each_picture(autocast):
    rng = np.random.default_rng(0)
    truths = rng.random((3, 21, 34, 3)) * np.reshape([1, 0.3, 0.05], (3, 1, 1, 1))
    pictures = (truths + rng.normal(0.02, 0.1, truths.shape)).clip(0, 1)
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "channel_axis": -1}
    oracles = {
        psnr: lambda p, t: metrics.peak_signal_noise_ratio(t, p, data_range=1),
        ssim: lambda p, t: metrics.structural_similarity(t, p, data_range=1, **window),
        chroma_error: lambda p, t: np.linalg.norm((color.rgb2lab(p) - color.rgb2lab(t))[..., 1:], axis=-1),
    }
    for metric, oracle in oracles.items():
        with torch.autocast("cpu", torch.bfloat16, autocast):
            ours = metric(tensor(pictures), tensor(truths))
        expected = [np.mean(oracle(*pair)) for pair in zip(pictures, truths, strict=True)]
        assert ours.tolist() == pytest.approx(expected, rel=1e-4), metric.__name__


def test_a_perfect_picture_has_a_finite_psnr():
    picture = torch.full((1, 3, 4, 4), 0.5)
    assert psnr(picture, picture).item() == pytest.approx(58.92, abs=0.01)
