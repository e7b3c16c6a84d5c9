import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import shortest_path
from torch import nn

from metaloom.models.pretrained.weights import idle_parameters
from metaloom.models.tasks.motion.builder import Architecture
from metaloom.models.tasks.motion.config import Lora
from metaloom.models.tasks.motion.encoder import GraphBlock, Timeline, skeleton_graphs, with_bones
from metaloom.models.tasks.motion.model import ClipBridge, add_adapters
from metaloom.models.tasks.motion.source import MotionBatch, T5Tokenizer

# HumanML3D's kinematic chains.
CHAINS = [[0, 2, 5, 8, 11], [0, 1, 4, 7, 10], [0, 3, 6, 9, 12, 15], [9, 14, 17, 19, 21], [9, 13, 16, 18, 20]]
T5 = {"model_type": "t5", "vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2}
T5 |= {"num_layers": 1, "decoder_start_token_id": 0}


def architecture(**t5):
    return Architecture(
        t5=T5 | t5, trunk=(4, 4), branch=(8,), encoder_dropout=0.5, bridge_dropout=0, lora=None
    )


@pytest.fixture
def model():
    torch.manual_seed(0)
    return architecture().build()


def batch_of(clips, texts):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor([0, *text]) for text in texts], batch_first=True)
    lengths = [clip.shape[1] for clip in clips]
    return MotionBatch(torch.cat(clips, dim=1), lengths, tokens, tokens > 0, torch.arange(len(clips)))


def test_the_graphs_and_bones_follow_the_skeleton():
    links = np.zeros((22, 22))
    joints = torch.arange(66.0).view(22, 3) ** 2
    bones = torch.zeros(22, 3)
    for chain in CHAINS:
        links[chain[:-1], chain[1:]] = 1
        bones[chain[1:]] = joints[chain[:-1]] - joints[chain[1:]]
    assert torch.equal(with_bones(joints), torch.cat([joints, bones], dim=1))

    hops, expected = shortest_path(links, directed=False).astype(int), np.zeros((7, 22, 22))
    for v, w in np.argwhere(hops <= 3):
        kind = 0 if v == w else 2 * hops[v, w] - (hops[0, v] >= hops[0, w])
        expected[kind, v, w] = 1 / (hops[:, w] <= 3).sum()
    np.testing.assert_allclose(skeleton_graphs(), expected, atol=1e-7)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_block_is_the_papers_formula_on_clips_of_one_length(is_global):
    torch.manual_seed(0)
    block = GraphBlock(3, 5, dropout=0, is_global=is_global)
    for parameter in block.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(4, 3, 6, 22)  # Clips, channels, time, joints.
    graphs = (
        torch.rand(4, 4, 22, 22) if is_global else (skeleton_graphs() * block.importance).repeat(4, 1, 1, 1)
    )

    def norm(layer, values):
        return nn.functional.batch_norm(values, None, None, layer.weight, layer.bias, training=True)

    def pointwise(layer, values):
        return nn.functional.conv2d(values, layer.weight[..., None, None], layer.bias)

    y = torch.einsum("nkctv,nkvw->nctw", pointwise(block.spatial, x).unflatten(1, (-1, 5)), graphs)
    y = norm(block.temporal_norm, block.temporal(norm(block.spatial_norm, y).relu())).relu()
    y = y + norm(block.shortcut_norm, pointwise(block.shortcut, x))

    timeline = Timeline([6, 6], x.device)
    by_frame = graphs.unflatten(0, (2, 2))[:, timeline.clips] if is_global else None
    ours = block(x.permute(0, 2, 3, 1).reshape(2, 12, 22, 3), timeline, by_frame)
    torch.testing.assert_close(ours, y.permute(0, 2, 3, 1).reshape(2, 12, 22, 5), atol=1e-4, rtol=1e-4)


def test_longer_neighbours_and_their_padding_change_nothing(model):
    clips, texts = [torch.randn(2, frames, 22, 3) for frames in (11, 1, 3)], [[5, 6, 7, 8, 1], [1], [9, 1]]
    model.eval()

    def losses(batch):
        return model.token_losses(model(batch).memory, batch)

    alone = [losses(batch_of([clip], [text])) for clip, text in zip(clips, texts, strict=True)]
    torch.testing.assert_close(losses(batch_of(clips, texts)), torch.cat(alone))


@pytest.mark.parametrize("tied", [True, False])
def test_the_loss_is_transformers_own(tied):
    torch.manual_seed(0)
    model = architecture(tie_word_embeddings=tied).build().eval()
    assert (model.t5.lm_head.weight is model.t5.shared.weight) == tied
    batch, memory = batch_of([torch.zeros(2, 1, 22, 3)] * 2, [[5, 6, 7, 1], [9, 1]]), torch.randn(2, 22, 16)
    labels = batch.tokens.masked_fill(~batch.is_target, -100)[:, 1:].contiguous()
    expected = model.t5(encoder_outputs=(memory,), labels=labels).loss
    torch.testing.assert_close(model.token_losses(memory, batch).mean(), expected)


@pytest.mark.parametrize("lora", [False, True])
def test_only_a_clip_that_differs_from_its_expert_has_a_difference_even_in_training(model, lora):
    if lora:
        add_adapters(model, Lora(rank=2, dropout=0.5))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(parameter, std=0.01)
    batch = batch_of([torch.randn(1, 5, 22, 3).repeat(2, 1, 1, 1), torch.randn(2, 4, 22, 3)], [[1], [1]])
    frames = batch.frames.clone()
    same, other = model.train()(batch).compared[..., model.encoder.width :].split(batch.lengths)
    assert same.abs().max() < 1e-4 and other.abs().mean() > 0.1
    assert torch.equal(batch.frames, frames)


def test_the_clip_bridge_drops_what_all_clips_share_and_takes_a_lone_clip():
    torch.manual_seed(0)
    bridge, pooled = ClipBridge(2, 5, dropout=0), torch.randn(6, 22, 4)
    expected = nn.functional.batch_norm(bridge.linear(pooled.flatten(1)), None, None, training=True)
    torch.testing.assert_close(bridge(pooled + torch.randn(22, 4))[:, 0], expected, atol=1e-4, rtol=1e-4)
    assert bridge(pooled[:1]).shape == (1, 1, 5)


def test_a_vocabulary_of_the_training_texts_has_their_words_whole_and_spells_others():
    tokenizer = T5Tokenizer.of_words(["Bend your knees.", "Don't lean, 放松"])
    assert len(tokenizer.encode("Bend your knees")) == 3
    for text in ("Don't bend, 松放!", "Quick jab: 2 more"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_every_parameter_is_reached_under_autocast(model):
    batch = batch_of([torch.randn(2, 2, 22, 3)], [[5, 1]])
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.train().token_losses(model(batch).memory, batch).sum()
    assert loss.dtype == torch.float32 and loss.isfinite()
    assert idle_parameters(model, loss) == []
