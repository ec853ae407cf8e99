"""Text for the examples, as token ids."""

import codecs
import re
import tempfile
from itertools import accumulate, cycle, pairwise, takewhile
from pathlib import Path
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

import torch

from parallel_core import data

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | None) -> str:
    """A text file with its line ends made plain or, by default, Python's own reference manual."""
    if path is None:
        return "\n\n".join(topics[name] for name in sorted(topics))
    try:
        raw = Path(path).read_bytes()
        text = raw.decode(next((name for mark, name in MARKS.items() if raw.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        raise SystemExit(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not Unicode text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def published_tokenizer(model: str) -> "Tokenizer":
    """That of a hub model or a folder, set to neither cut nor pad a text."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError
    from tokenizers import Tokenizer

    file = Path(model, "tokenizer.json")
    if not Path(model).is_dir():
        try:
            file = Path(hf_hub_download(model, "tokenizer.json"))
        except (OSError, HFValidationError) as error:
            raise SystemExit(f"{model} is no folder, and the hub gave no tokenizer.json: {error}") from None
    if not file.is_file():
        raise SystemExit(f"{model} has no tokenizer.json. Save the model's tokenizer into it.")
    try:
        tokenizer = Tokenizer.from_str(read_text(str(file)))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise SystemExit(f"{file} is not a tokenizer: {error}. Save the model's tokenizer again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def tokenize(text: str, model: str) -> torch.Tensor:
    return torch.tensor(tokenize_each([text], model)[0], dtype=torch.int64)


def tokenize_each(texts: list[str], model: str) -> list[list[int]]:
    """Ids from the tokenizer of a hub model or a folder. The tiny model reads bytes."""
    if model == "tiny":
        return [list(text.encode()) for text in texts]
    return [encoding.ids for encoding in published_tokenizer(model).encode_batch(texts)]


def documents(text: str) -> list[str]:
    """Runs of 1 to 16 paragraphs, whose lengths vary as real documents' do. Or of lines, or of shorter pieces."""
    parts = re.findall(r"(?s).+?(?:\n\n+|\Z)", text)
    parts = parts if len(parts) >= 200 else text.splitlines(keepends=True)
    parts = parts if len(parts) >= 200 else re.findall(r"(?s).{1,40}\S{0,20}", text)
    ends = list(takewhile(lambda end: end < len(parts), accumulate(cycle([3, 16, 1, 7, 12]), initial=0)))
    return ["".join(parts[start:end]) for start, end in pairwise([*ends, len(parts)])]


def token_file(ids: list[list[int]], vocab_size: int) -> data.TokenFile:
    """A real corpus is written once, beforehand, and not by each rank."""
    with tempfile.TemporaryDirectory() as folder:
        with data.TokenWriter(f"{folder}/corpus", vocab_size=vocab_size) as writer:
            for document in ids:
                writer.add(document)
        return data.TokenFile(f"{folder}/corpus")  # A mapped file outlives its name.
