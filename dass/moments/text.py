"""Encodes a sentence as one vector, with an LSTM or with a frozen pretrained model."""

import functools
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dass.errors import DassError
from dass.files import opened_text
from dass.imports import require_extra
from dass.moments.config import Config
from dass.pretrained import digest_of, load_model, loading

MAX_WORDS = 200
# GloVe's files start with the most common words. A run keeps these, and those of its sentences.
_COMMON_WORDS = 50_000
_MAX_GLOVE_BYTES = 8 * 2**30


def words_of(sentence: str) -> list[str]:
    """Splits a sentence into lower-case words without punctuation, so that "milk?" is "milk"."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFC", sentence).lower())


def read_glove(path: Path, wanted: Collection[str]) -> tuple[list[str], Tensor]:
    """Returns the common and the `wanted` words of a GloVe file, with vectors (words, width)."""
    vectors: dict[str, np.typing.NDArray[np.float32]] = {}
    width = 0
    with opened_text(path, _MAX_GLOVE_BYTES) as file:
        for number, line in enumerate(file, start=1):
            word = (line.split(maxsplit=1) or [""])[0]
            is_kept = word in wanted or (number <= _COMMON_WORDS and words_of(word) == [word])
            if not is_kept or word in vectors:
                continue
            cells = line.split()[1:]
            # word2vec's text files start with two counts, and a few of GloVe's words hold spaces.
            if (number == 1 and len(cells) == 1) or 0 < width < len(cells):
                continue
            try:
                vectors[word], width = np.array(cells, np.float32), width or len(cells)
                if not 0 < len(cells) == width or not np.isfinite(vectors[word]).all():
                    raise ValueError
            except ValueError:
                count = width or "its"
                raise DassError(
                    f"{path}, line {number}: expected a word and {count} numbers"
                ) from None
    if not any(word in vectors for word in wanted):
        raise DassError(f"{path}: has none of the sentences' words")
    return list(vectors), torch.from_numpy(np.stack(list(vectors.values())))


class WordEncoder(nn.Module):
    """An LSTM over word vectors. An unknown word gets a vector of zeros."""

    def __init__(self, config: Config, vocabulary: Sequence[str]) -> None:
        super().__init__()
        self.numbers = {word: number for number, word in enumerate(vocabulary, start=1)}
        self.words = nn.Embedding(1 + len(vocabulary), config.word_width, padding_idx=0)
        self.words.requires_grad_(config.glove is None)
        self.lstm = nn.LSTM(config.word_width, config.width, config.text_layers, batch_first=True)
        self.exit = nn.Linear(config.width, config.width)

    def forward(self, sentences: Sequence[str]) -> Tensor:
        numbers = [torch.tensor([self.numbers.get(w, 0) for w in words_of(s)]) for s in sentences]
        padded = nn.utils.rnn.pad_sequence(numbers, batch_first=True).to(self.words.weight.device)
        states, _ = self.lstm(self.words(padded))
        vectors: Tensor = self.exit(states[range(len(numbers)), [len(own) - 1 for own in numbers]])
        return vectors


@dataclass(frozen=True)
class Pinned:
    """Identifies the exact pretrained text encoder that a run was trained with."""

    name: str
    revision: str | None
    digest: str


class SentenceEncoder(nn.Module):
    """A linear layer on the mean token of a frozen model. Only the linear layer is stored."""

    def __init__(self, name: str, width: int, pinned: Pinned | None = None) -> None:
        super().__init__()
        require_extra("moments")
        model, name, revision = load_model(name, pinned.revision if pinned else None)
        self.pinned = Pinned(name, revision, digest_of(dict(model.named_parameters())))
        if pinned and pinned.digest != self.pinned.digest:
            raise DassError(f"{name}: its weights differ from those that the run was trained with")
        with loading(name) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )

            @functools.cache
            @torch.no_grad()
            def embed(sentence: str) -> Tensor:
                tokens = tokenizer(sentence, truncation=True, return_tensors="pt")
                mean = model(**tokens).last_hidden_state[0].mean(0)
                return nn.functional.layer_norm(mean, mean.shape)

            self.embed, inputs = embed, len(embed("a"))
        self.exit = nn.Linear(inputs, width)

    def forward(self, sentences: Sequence[str]) -> Tensor:
        means = torch.stack([self.embed(sentence) for sentence in sentences])
        vectors: Tensor = self.exit(means.to(self.exit.weight.device))
        return vectors
