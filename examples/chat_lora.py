"""Fine-tune a chat model with LoRA, with a loss on the answers only, and save the adapter for PEFT.

    python examples/chat_lora.py --out adapter
    torchrun --nproc-per-node 2 examples/chat_lora.py --tp 2 --chats chats.jsonl --out adapter

Each line of --chats is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", ...}, ...]}.
Without it, the model learns to answer with the first paragraphs of Python's reference manual.
"""

import argparse
import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import parallel_core as pc
from parallel_core import data, data_parallel, lora, metrics, models
from parallel_kernels import capabilities

parser = argparse.ArgumentParser(description="Fine-tune a chat model with LoRA.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--chats", type=Path, help="a file with a chat on each line")
parser.add_argument("--out", required=True, help="the folder for the adapter")
parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
parser.add_argument("--pp", type=int, default=1, help="ranks that hold different layers")
parser.add_argument("--rank", type=int, default=16, help="the adapters' rank")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=8, help="answers in each step, over all ranks")
parser.add_argument("--max-tokens", type=int, default=1024, help="tokens in a microbatch")
parser.add_argument("--lr", type=float, default=5e-4)
args = parser.parse_args()

mesh = pc.init_mesh(tp=args.tp, pp=args.pp)
log = print if mesh.world.rank == 0 else lambda line: None
tokenizer = AutoTokenizer.from_pretrained(args.model)


def sample(messages: list[dict]) -> dict:
    """The last message as an answer to those before it, in the tokens that generation would see and give.

    Few templates mark their answers, and some rewrite earlier turns, so each answer is a sample of its own.
    """
    prompt = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    if not whole.startswith(prompt):
        raise SystemExit(f"The chat template does not continue its own prompt:\n{prompt!r}\n{whole!r}")
    # The template has written any start token, and the token that ends the turn is part of the answer.
    asked, answer = tokenizer([prompt, whole[len(prompt) :]], add_special_tokens=False).input_ids
    return {"input_ids": (asked + answer)[:-1], "targets": [-100] * (len(asked) - 1) + answer}


# 1. The data. Cutting a long sample could leave it no answer, or teach answers that never end.
if args.chats:
    chats = [json.loads(line)["messages"] for line in args.chats.read_bytes().splitlines() if line.strip()]
else:
    chats = [
        [
            {"role": "user", "content": f"What does Python's manual say about {topic}?"},
            {"role": "assistant", "content": " ".join(text.split("\n\n")[1].split())},
        ]
        for topic, text in topics.items()
    ]
answers = [
    sample(chat[: i + 1]) for chat in chats for i in range(1, len(chat)) if chat[i]["role"] == "assistant"
]
samples = [each for each in answers if len(each["input_ids"]) <= args.max_tokens]
log(f"{len(samples)} answers; {len(answers) - len(samples)} more are longer than --max-tokens")
if not 1 <= args.batch <= len(samples):
    parser.error(f"--batch must be between 1 and the {len(samples)} answers")

# 2. The model. Only the adapters get gradients and optimizer state.
dtype = torch.bfloat16 if capabilities(mesh.device).bf16 else torch.float32
model = models.from_pretrained(args.model, mesh=mesh, dtype=dtype).train()
lora.apply(model, rank=args.rank, alpha=2 * args.rank, dropout=0.05)
pipeline = model.pipeline()
optimizer = data_parallel.DistributedOptimizer(
    model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=args.lr
)

# 3. The loop. All ranks draw the same samples, and each data rank packs its share.
draws, run = random.Random(0), metrics.RunMetrics(mesh=mesh)
for step in range(1, args.steps + 1):
    chosen = draws.sample(samples, args.batch)
    batch = data.pack(chosen, group=mesh.dp, max_tokens=args.max_tokens, first_id=step * args.batch)
    with optimizer.last_backward():
        result = pipeline.step(batch.microbatches, scale=optimizer.loss_scale / batch.num_targets)
    optimizer.step()
    optimizer.zero_grad()
    loss = run.report(sums={"loss": result.metrics["loss_sum"] / batch.num_targets})["loss"]
    log(f"step {step:3}  loss {loss:.4f}  on {batch.num_targets} of {batch.num_tokens} tokens")

models.save_adapter(model, args.out)
log(f"saved; load it with models.from_pretrained({args.out!r}) or PEFT")
