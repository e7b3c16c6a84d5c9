import numpy as np
import pytest
import sacrebleu

from metaloom.models.metrics.text_overlap import CiderD, bleu, bleu_counts, rouge_l, words_of


def corpus(longest):
    """Texts over few words, so that n-grams recur. One text is empty, and one word is in every example."""
    rng = np.random.default_rng(longest)

    def sentence(most):
        return ("the", *map(str, rng.choice(list("abcd"), rng.integers(most))))

    references = [[sentence(14) for _ in range(rng.integers(1, 5))] for _ in range(30)]
    return [(), ("unseen", "a"), *(sentence(longest) for _ in range(28))], references


def joined(sentences):
    return [" ".join(words) for words in sentences]


@pytest.mark.parametrize("longest", [6, 20])
@pytest.mark.parametrize("order", [1, 4])
def test_bleu_is_sacrebleus(longest, order):
    texts, references = corpus(longest)
    streams = [[joined(own)[n] if n < len(own) else None for own in references] for n in range(4)]
    oracle = sacrebleu.BLEU(tokenize="none", smooth_method="none", max_ngram_order=order)
    expected = oracle.corpus_score(joined(texts), streams)
    assert expected.score > 0 and (expected.bp < 1) == (longest == 6)
    assert bleu(sum(map(bleu_counts, texts, references)), order) == pytest.approx(expected.score)


def ours():
    texts, references = corpus(14)
    cider = CiderD(references)
    return list(map(rouge_l, texts, references)), [cider.scores(words)[n] for n, words in enumerate(texts)]


def test_rouge_and_cider_are_those_of_coco_caption():
    pytest.importorskip("pycocoevalcap", reason="needs the oracle: pip install --no-deps pycocoevalcap==1.2")
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    texts, references = corpus(14)
    texts, references = joined(texts), list(map(joined, references))
    rouge = Rouge()
    rouge.beta = 1
    best = [max(rouge.calc_score([t], [r]) for r in own) for t, own in zip(texts, references, strict=True)]
    _, cider = Cider().compute_score(dict(enumerate(references)), {n: [t] for n, t in enumerate(texts)})
    np.testing.assert_allclose(ours(), [100 * np.array(best), cider], atol=1e-12)


def test_rouge_and_cider_keep_the_means_that_coco_caption_gave():
    assert np.mean(ours(), axis=1) == pytest.approx([49.759981, 0.90449910])


def test_case_punctuation_and_the_kind_of_apostrophe_do_not_count():
    assert words_of("Don\u2019t lean\u2014TURN, 'now'!") == ("don't", "lean", "turn", "now")
    assert bleu(bleu_counts(words_of("..."), [("a",)]), 1) == 0
