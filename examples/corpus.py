"""Text for the examples, as token ids."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

import torch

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
        data = Path(path).read_bytes()
        text = data.decode(next((name for mark, name in MARKS.items() if data.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        raise SystemExit(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not Unicode text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} is binary, or UTF-16 with no byte order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def tokenize(text: str, model: str) -> torch.Tensor:
    """Ids from the tokenizer of a hub model or a folder. The tiny model reads bytes."""
    if model == "tiny":
        return torch.tensor(list(text.encode()), dtype=torch.int64)
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    file = (
        Path(model, "tokenizer.json")
        if Path(model).is_dir()
        else Path(hf_hub_download(model, "tokenizer.json"))
    )
    if not file.is_file():
        raise SystemExit(f"{model} has no tokenizer.json. Save the model's tokenizer into it.")
    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    return torch.tensor(tokenizer.encode(text).ids, dtype=torch.int64)
