"""The colour spaces, the losses and both networks, each against a second account of it."""

import numpy as np
import pytest
import torch
from skimage import color
from torch.nn import functional

from metaloom.errors import InputError
from metaloom.models.pretrained.weights import idle_parameters
from metaloom.models.tasks.colorization.config import Architecture
from metaloom.models.tasks.colorization.model import Colorizer, take_published_weights
from metaloom.models.tasks.colorization.spaces import as_pictures

# The published network's encoder: each stage's width, convolutions and dilation.
STAGES = [(64, 2, 1), (128, 2, 1), (256, 3, 1), (512, 3, 1), (512, 3, 2), (512, 3, 2), (512, 3, 1)]


@pytest.fixture
def pixels():
    torch.manual_seed(0)
    return torch.randint(256, (2, 16, 24, 3), dtype=torch.uint8)


@pytest.mark.parametrize(("space", "loss", "power"), [("lab", "l2", 2), ("rgb", "l1", 1)])
def test_inputs_targets_and_losses(pixels, space, loss, power):
    rgb = pixels.numpy() / 255
    if space == "lab":
        lab = color.rgb2lab(rgb)
        grey, target = lab[..., :1] / 50 - 1, (lab[..., 1:] + 128) / 127.5 - 1
    else:
        grey, target = 2 * rgb @ [[0.299], [0.587], [0.114]] - 1, 2 * rgb - 1
    model, seen = Colorizer(Architecture(space=space, loss=loss)), []
    model.encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    output, losses = model(pixels)
    np.testing.assert_allclose(seen[0].permute(0, 2, 3, 1), grey, atol=1e-4)
    errors = abs(output.detach().permute(0, 2, 3, 1).numpy() - target) ** power
    assert losses.tolist() == pytest.approx(errors.mean((1, 2, 3)), rel=1e-4)
    assert idle_parameters(model, losses) == []

    picture = as_pictures(pixels)
    grey, target = model.space.split(picture)
    torch.testing.assert_close(
        model.space.join(grey, model.chroma(target, 16, 24)), picture, rtol=0, atol=1e-4
    )
    assert model.space.join(grey, 0 * target).std(1).max() < 1e-5


def test_the_basic_encoder_is_half_a_resnet_18():
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    ours, grey = Colorizer(Architecture()).encoder, torch.randn(2, 1, 32, 24)
    theirs = ResNetModel(
        ResNetConfig(num_channels=1, hidden_sizes=[64, 128], depths=[2, 2], layer_type="basic")
    )
    names = sorted(theirs.state_dict(), key=lambda name: "shortcut" in name)
    values = [value for _, value in sorted(ours.state_dict().items(), key=lambda item: "shortcut" in item[0])]
    theirs.load_state_dict(dict(zip(names, values, strict=True)))
    torch.testing.assert_close(ours(grey), theirs(grey).last_hidden_state)


def published_network(lightness):
    """Draws random tensors under the authors' names as it goes. Returns them, and chroma in CIELAB units."""
    tensors = {"model_class.0.weight": torch.zeros(529, 256, 1, 1), "model_class.0.bias": torch.zeros(529)}

    def drawn(name, shape, width):
        weight, bias = torch.empty(shape).uniform_(-2, 2) / np.prod(shape[1:]) ** 0.5, torch.randn(width) / 9
        tensors.update({f"{name}.weight": weight, f"{name}.bias": bias})
        return weight, bias

    def convolve(name, x, width, kernel=3, dilation=1):
        weights = drawn(name, (width, x.shape[1], kernel, kernel), width)
        return functional.conv2d(x, *weights, padding="same", dilation=dilation)

    def stage(name, first, x, width, count, dilation=1):
        for place in range(first, first + 2 * count, 2):
            x = convolve(f"{name}.{place}", x, width, dilation=dilation).relu()
        norm = {key: torch.rand(width) + 0.5 for key in ("running_mean", "running_var", "weight", "bias")}
        tensors.update({f"{name}.{first + 2 * count}.{key}": value for key, value in norm.items()})
        return functional.batch_norm(x, **norm)

    def step(number, x, skipped, width):
        up = functional.conv_transpose2d(
            x, *drawn(f"model{number}up.0", (x.shape[1], width, 4, 4), width), 2, 1
        )
        return (up + convolve(f"model{skipped}short{number}.0", outputs[skipped], width)).relu()

    outputs = [torch.cat([(lightness - 50) / 100, *[0 * lightness] * 3], 1)]
    for number, (width, count, dilation) in enumerate(STAGES, 1):
        x = outputs[-1][:, :, ::2, ::2] if number in (2, 3, 4) else outputs[-1]
        outputs.append(stage(f"model{number}", 0, x, width, count, dilation))
    x = stage("model8", 1, step(8, outputs[7], 3, 256), 256, 2)
    x = stage("model9", 1, step(9, x, 2, 128), 128, 1)
    x = functional.leaky_relu(convolve("model10.1", step(10, x, 1, 128), 128), 0.2)
    return tensors, 110 * convolve("model_out.0", x, 2, kernel=1).tanh()


def test_the_large_network_takes_a_file_of_the_published_form(pixels, tmp_path):
    lightness = torch.tensor(color.rgb2lab(pixels.numpy())[:, None, ..., 0], dtype=torch.float32)
    tensors, chroma = published_network(lightness)
    model, path = Colorizer(Architecture(network="large")).eval(), tmp_path / "siggraph17.pth"
    torch.save(tensors, path)
    take_published_weights(model.encoder, model.decoder, path)
    torch.testing.assert_close(model.space.chroma(model(pixels)[0]), chroma, rtol=0, atol=0.01)

    assert idle_parameters(model, model.train()(pixels)[1]) == []
    assert {int(value) for name, value in model.named_buffers() if name.endswith("tracked")} == {1}

    torch.save({"net.model1.0.bias": torch.zeros(64), "model1.2.bias": torch.zeros(64)}, path)
    with pytest.raises(
        InputError, match=r"missing from the file \(model1\.0\.weight.*\(net\.model1\.0\.bias"
    ):
        take_published_weights(model.encoder, model.decoder, path)
