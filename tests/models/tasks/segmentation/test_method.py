"""Each part of the method against a plain rewriting of its definition, or a library."""

import copy

import numpy as np
import pytest
import torch
from scipy.signal import argrelmax
from scipy.spatial.distance import cosine
from torch import nn

from metaloom.models.nn.functional import without_padding
from metaloom.models.tasks.segmentation.config import Architecture, SegmentsConfig
from metaloom.models.tasks.segmentation.model import (
    CausalLayer,
    FramePredictor,
    LinearFilter,
    contrast_losses,
    frame_mask,
)
from metaloom.models.tasks.segmentation.segmenting import finch, predict_frames, segment, strict_peaks


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = FramePredictor(Architecture(features=6, width=8, layers=2, heads=2, window=40))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def test_a_layer_is_torchs_post_norm_layer_with_one_projection_for_all_heads():
    torch.manual_seed(0)
    ours = CausalLayer(8, 2, dropout=0)
    theirs = nn.TransformerEncoderLayer(8, 2, 32, dropout=0, activation="gelu", batch_first=True)
    attention = theirs.self_attn
    attention.in_proj_weight.data = torch.cat([torch.block_diag(w, w) for w in ours.qkv.weight.data.chunk(3)])
    attention.in_proj_bias.data = torch.cat([bias.repeat(2) for bias in ours.qkv.bias.data.chunk(3)])
    attention.out_proj, theirs.linear1, theirs.linear2 = ours.output, *ours.feed_forward[::2]
    states = torch.randn(3, 7, 8)
    torch.testing.assert_close(
        ours(states), theirs(states, nn.Transformer.generate_square_subsequent_mask(7))
    )


def test_each_frame_is_predicted_from_the_others_alone(model):
    features = torch.randn(7, 6)
    states, expected = model.eval().project(features), []
    for t in range(7):
        sides = (model.forwards, states[:t]), (model.backwards, states[t + 1 :].flip(0))
        outputs = [model.restore(side(context[None])[:, -1]) for side, context in sides if len(context)]
        expected.append(model.merge(sum(outputs) / len(outputs)))
    torch.testing.assert_close(model(features[None], torch.tensor([7]))[0], torch.cat(expected))


@pytest.mark.parametrize("taps", [1, 2, 9])
def test_the_filter_reads_its_taps_and_never_the_frame_itself(taps):
    torch.manual_seed(0)
    layer, lengths = LinearFilter(taps), torch.tensor([12])
    nn.init.normal_(layer.weight)
    matrix = layer(torch.eye(15)[None], lengths)[0]  # Row t: what frame t takes from each frame.
    gaps = (torch.arange(12)[:, None] - torch.arange(12)).abs()
    assert torch.equal(matrix[:12, :12].abs() > 1e-6, (gaps > 0) & (gaps <= taps))
    torch.testing.assert_close(matrix[:12].sum(1), torch.ones(12))
    assert not matrix[12:].any() and not matrix[:, 12:].any()


def test_a_filtered_model_starts_at_the_neighbours_mean_and_can_reach_least_squares():
    torch.manual_seed(0)
    frames = torch.randn(1, 304, 6).unfold(1, 3, 1).sum(-1).cumsum(1)
    model = FramePredictor(Architecture(features=6, width=4, layers=1, window=302, taps=3))
    lengths = torch.tensor([302])
    torch.testing.assert_close(model(frames, lengths)[:, 1:-1], (frames[:, :-2] + frames[:, 2:]) / 2)

    def error():
        model.zero_grad()
        (loss := (model.filter(frames, lengths) - frames)[:, 3:-3].square().mean()).backward()
        return loss

    torch.optim.LBFGS(model.filter.parameters(), line_search_fn="strong_wolfe").step(error)
    context = frames.unfold(1, 7, 1).reshape(-1, 7).double().numpy()
    context = context - context[:, :1]  # For weights that sum to 1.
    _, [least], *_ = np.linalg.lstsq(context[:, [1, 2, 4, 5, 6]], context[:, 3])
    assert error().item() == pytest.approx(least / len(context), rel=1e-3)


def test_padding_changes_no_output_gradient_or_statistic(model):
    features, lengths = torch.randn(3, 40, 6), torch.tensor([27, 2, 21])
    padded = features.masked_fill(~frame_mask(lengths, 40)[..., None], 1e4)

    def outcome(model, features):
        predicted = model(features, lengths)
        terms = without_padding(model.clips, predicted, frame_mask(lengths, features.shape[1]))
        losses = contrast_losses(terms, lengths, 5, 1.0)
        losses.sum().backward()
        return predicted[:, :27], losses[:, :5], [p.grad for p in model.parameters()], list(model.buffers())

    tight = outcome(copy.deepcopy(model), features[:, :27])
    torch.testing.assert_close(outcome(model, padded), tight, rtol=1e-4, atol=1e-4)


def test_each_anchors_contrast_follows_the_formula():
    torch.manual_seed(0)
    terms, lengths = torch.randn(3, 33, 4, requires_grad=True), [33, 21, 19]
    expected = torch.zeros(3, 6)
    for row, count in enumerate([6, 4]):  # The third has too few clips.
        clips = [terms[row, 5 * i : 5 * i + 5].sum(0) for i in range(count)]
        for i in range(count):
            s = [torch.cosine_similarity(clips[i], other, dim=0) / 0.5 for other in clips]
            push = sum(s[n].exp() for n in range(count) if abs(n - i) > 1).log()
            expected[row, i] = torch.stack([push - s[p] for p in (i - 1, i + 1) if 0 <= p < count]).mean()
    ours = contrast_losses(terms, torch.tensor(lengths), 5, 0.5)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses.sum(), terms) for losses in (ours, expected)))
    assert contrast_losses(terms[:, :3], torch.tensor([3, 2, 2]), 5, 0.5).sum() == 0


@pytest.mark.parametrize(("frames", "span"), [(2, 40), (40, 40), (41, 40), (400, 40), (30, 2), (30, 7)])
def test_overlapping_windows_put_every_frame_in_its_place(frames, span):
    def doubling(windows, lengths):
        assert lengths.tolist() == [min(span, frames)] * len(windows)
        return 2 * windows

    features = torch.arange(frames * 3.0).view(frames, 3)
    torch.testing.assert_close(predict_frames(doubling, features, span), 2 * features)


def test_windows_that_disagree_leave_no_seam():
    ramp = torch.arange(200.0)[:, None]
    blended = predict_frames(lambda windows, _: windows[:, :1].expand_as(windows), ramp, 40)
    assert blended[-1] == 160
    assert blended.diff(dim=0).abs().max() < 2  # Neighbouring windows are 20 apart.


@pytest.mark.parametrize("radius", [1, 3, 120])
def test_peaks_are_scipys(radius):
    rng = np.random.default_rng(0)
    for length in (1, 2, 3, 50, 700):
        for signal in (rng.random(length), rng.integers(9, size=length).astype(float)):
            assert strict_peaks(signal, radius).tolist() == argrelmax(signal, order=radius)[0].tolist()


@pytest.mark.parametrize(("error_weight", "start"), [(1, 12), (0.7, 12), (0, 20)])
def test_a_segment_starts_at_the_frame_that_surprises(error_weight, start):
    predicted = torch.eye(2).repeat_interleave(20, dim=0)
    features = predicted.clone()
    features[12] += 3
    found = segment(predicted, features, SegmentsConfig(radius=10, error_weight=error_weight))
    assert found.segments == [
        {"start": 0, "stop": start, "cluster": 0},
        {"start": start, "stop": 40, "cluster": 1},
    ]
    assert (found.error.argmax(), np.nanargmin(found.similarity)) == (12, 20)


def plain_finch(pieces, wanted):
    def distances(groups):
        means = [np.concatenate([pieces[i] for i in group]).mean(0) for group in groups]
        return np.array([[9 if a is b else cosine(a, b) for b in means] for a in means])

    def joined(groups, links):
        result = list(groups)
        for a, b in links:
            touching = [group for group in result if group & (groups[a] | groups[b])]
            result = [group for group in result if group not in touching] + [set().union(*touching)]
        return result

    groups = [{i} for i in range(len(pieces))]
    while len(groups) > 1 and len(fewer := joined(groups, enumerate(distances(groups).argmin(1)))) >= wanted:
        groups = fewer
    while len(groups) > wanted:
        groups = joined(groups, [divmod(distances(groups).argmin(), len(groups))])
    return sorted(map(sorted, groups))


@pytest.mark.parametrize(
    ("count", "wanted"), [(1, 3), (3, 5), (5, 5), (6, 5), (24, 1), (24, 3), (24, 5), (24, 12)]
)
def test_finch_follows_its_definition(count, wanted):
    rng = np.random.default_rng(wanted)
    pieces = [rng.normal(size=4) + rng.normal(size=(rng.integers(1, 30), 4)) for _ in range(count)]
    clusters = finch(np.array([piece.sum(0) for piece in pieces]), wanted)
    groups = [np.flatnonzero(clusters == number).tolist() for number in range(min(count, wanted))]
    assert groups == plain_finch(pieces, wanted)
