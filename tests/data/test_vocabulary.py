from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import parallel_core as pc
from parallel_core import data
from tests.data.corpora import write

TEXT = " ".join(word for word in topics["types"].split() if word.isalpha() and word.isascii())
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "</s>"]


def trained(kind):
    options = {"vocab_size": 200, "special_tokens": SPECIAL, "show_progress": False}
    model, splitter, trainer = {
        "wordpiece": (models.WordPiece(), pre_tokenizers.BertPreTokenizer(), trainers.WordPieceTrainer),
        "sentencepiece": (models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer),
        "bytes": (models.BPE(), pre_tokenizers.ByteLevel(), trainers.BpeTrainer),
    }[kind]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator([TEXT], trainer(**options))
    return tokenizer


def assert_whole_words(tokenizer, vocabulary, folder):
    """The tokenizer's own record of each token's word is the reference."""
    encoding = tokenizer.encode(TEXT, add_special_tokens=False)
    words = np.array(encoding.word_ids)
    assert len(words) > 1.02 * words[-1]
    assert vocabulary.word_starts[encoding.ids[1:]].tolist() == [a != b for a, b in pairwise(words)]
    dataset = data.MaskedLM(write(folder, [encoding.ids]), vocabulary, length=64, pairs=False)
    chosen = (
        np.concatenate([sample["targets"][1 : sample["attention_mask"].sum() - 1] for sample in dataset]) >= 0
    )
    assert chosen.mean() == pytest.approx(0.15, abs=0.02)
    assert not set(words[chosen]) & set(words[~chosen])


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece", "bytes"])
def test_whole_words_are_masked_with_any_kind_of_tokenizer(tmp_path, kind):
    tokenizer = trained(kind)
    vocabulary = data.Vocabulary.from_tokenizer(tokenizer)
    roles = [
        vocabulary.pad_id,
        vocabulary.first_id,
        vocabulary.separator_id,
        vocabulary.mask_id,
        vocabulary.end_id,
    ]
    assert roles == [0, 2, 3, 4, 5]
    assert vocabulary.is_special.nonzero()[0].tolist() == list(range(6))
    assert_whole_words(tokenizer, vocabulary, tmp_path)


def test_ordinary_text_that_is_spelled_like_a_special_token_gets_no_role():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "</s>": 1, "<s>": 2, "<pad>": 3}))
    assert data.Vocabulary.from_tokenizer(tokenizer, grow=True).end_id == 1, "it marks no token of its own"
    tokenizer.add_special_tokens(["<|im_start|>"])
    assert data.Vocabulary.from_tokenizer(tokenizer).end_id is None
    tokenizer.add_special_tokens(["<|endoftext|>"])
    vocabulary, end = data.Vocabulary.from_tokenizer(tokenizer), tokenizer.token_to_id("<|endoftext|>")
    assert (vocabulary.end_id, vocabulary.pad_id, vocabulary.first_id) == (end, end, None)
    assert not vocabulary.is_special[:4].any()


def test_growing_adds_the_missing_tokens_once(tmp_path):
    tokenizer = trained("bytes")
    with pytest.raises(pc.ConfigError, match="grow=True"):
        data.UL2(write(tmp_path, [[9]]), data.Vocabulary.from_tokenizer(tokenizer), length=32)
    for _ in range(2):
        vocabulary = data.Vocabulary.from_tokenizer(tokenizer, grow=True)
        assert vocabulary.size == tokenizer.get_vocab_size() == 303
        assert tokenizer.id_to_token(vocabulary.sentinels[7]) == "<extra_id_7>"
        assert tokenizer.id_to_token(vocabulary.modes["[X]"]) == "[X]"


@pytest.mark.parametrize(
    "options", [{"pad_id": 10}, {"sentinels": [1, 1]}, {"word_starts": [True]}, {"end_id": "</s>"}]
)
def test_ids_that_cannot_be_right_are_refused(options):
    with pytest.raises(pc.ConfigError):
        data.Vocabulary(10, **options)


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "size", "pad", "end", "sentinel"),
    [
        ("google-bert/bert-base-uncased", 30_625, 0, None, 30_522),
        ("google-t5/t5-small", 32_103, 0, 1, 32_099),
        ("distilbert/distilgpt2", 50_360, 50_256, 50_256, 50_257),
    ],
)
def test_published_tokenizers(tmp_path, name, size, pad, end, sentinel):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    plain = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    plain.no_truncation()
    for tokenizer in (AutoTokenizer.from_pretrained(name), plain):
        vocabulary = data.Vocabulary.from_tokenizer(tokenizer, grow=True)
        assert (vocabulary.size, vocabulary.pad_id, vocabulary.end_id, vocabulary.sentinels[0]) == (
            size,
            pad,
            end,
            sentinel,
        )
        spare = dict(zip(("first_id", "separator_id", "mask_id"), vocabulary.sentinels, strict=False))
        assert_whole_words(plain, data.Vocabulary.from_tokenizer(tokenizer, **spare), tmp_path)
