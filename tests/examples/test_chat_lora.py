import json
import re
import runpy
import sys

import torch
from tokenizers import Tokenizer, pre_tokenizers, processors
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from parallel_core import models

WORDS = ["<s>", "user", "assistant", "<end>", "one", "two", "three", "four"]
TEMPLATE = (
    "<s> {% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def test_only_answers_are_learned_and_the_adapter_gives_them(tmp_path, monkeypatch, capsys):
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(tmp_path)
    config = models.DecoderConfig(vocab_size=8, hidden=32, layers=1, heads=2, ffn_hidden=32, init_std=0.2)
    models.save_pretrained(models.build(config), tmp_path)
    chats = [["one", "two three", "four", "one"], ["two", "four " * 20]]
    turns = [[{"role": WORDS[1 + i % 2], "content": text} for i, text in enumerate(chat)] for chat in chats]
    (tmp_path / "chats").write_text("\n".join(json.dumps({"messages": chat}) for chat in turns))
    options = {"model": tmp_path, "chats": tmp_path / "chats", "out": tmp_path / "out", "max-tokens": 20}
    options |= {"steps": 15, "batch": 2, "lr": 0.01}
    monkeypatch.setattr(
        sys, "argv", ["chat_lora.py", *(f"--{key}={value}" for key, value in options.items())]
    )
    first, second = runpy.run_path("examples/chat_lora.py")["samples"]
    assert first == {"input_ids": [0, 1, 4, 3, 2, 5, 6], "targets": [-100] * 4 + [5, 6, 3]}
    assert second["targets"] == [-100] * 11 + [4, 3]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 4
    model = models.from_pretrained(tmp_path / "out")
    assert models.generate(model, torch.tensor([[0, 1, 4, 3, 2]]), max_new_tokens=3)[0, -3:].tolist() == [
        5,
        6,
        3,
    ]
