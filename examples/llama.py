"""Tensor parallelism for a stock `transformers` Llama, with a plain torch optimizer and our checkpoints.

    torchrun --nproc-per-node 2 examples/llama.py --out run

Only the linears change, and they keep their names. So the checkpoint loads into the stock model too.
"""

import argparse

import torch
from corpus import read_text, tokenize
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import parallel_core as pc
from parallel_core import data_parallel
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp


def parallelize(model: LlamaForCausalLM, group: pc.Group) -> None:
    """Split every layer's heads and MLP over the group, in place. Each rank must start with the same weights."""
    if model.config.num_key_value_heads < group.size:
        raise SystemExit(
            f"{model.config.num_key_value_heads} key/value heads are too few for {group.size} ranks."
        )
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        # A rank takes whole key/value heads, and with each the query heads that read it.
        head, queries = attention.head_dim, attention.head_dim * attention.num_key_value_groups
        for name, unit in {"q_proj": queries, "k_proj": head, "v_proj": head}.items():
            replace(attention, name, tp.ColumnParallelLinear, group=group, unit=unit)
        replace(attention, "o_proj", tp.RowParallelLinear, group=group, unit=queries)
        replace(mlp, "gate_proj", tp.ColumnParallelLinear, group=group)
        replace(mlp, "up_proj", tp.ColumnParallelLinear, group=group)
        replace(mlp, "down_proj", tp.RowParallelLinear, group=group)


def replace(parent: nn.Module, name: str, kind: type[nn.Module], **options: object) -> None:
    old = getattr(parent, name)
    placed = {"device": old.weight.device, "dtype": old.weight.dtype}
    new = kind(old.in_features, old.out_features, old.bias is not None, **options, **placed)
    pc.load_full_state_dict(new, old.state_dict())
    setattr(parent, name, new)


def load(name: str) -> LlamaForCausalLM:
    if name != "tiny":
        return LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 125, "num_attention_heads": 6, "num_key_value_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a transformers Llama with tensor parallelism.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, a folder, or 'tiny'"
    )
    parser.add_argument("--text", help="a text file; by default, Python's reference manual")
    parser.add_argument("--tp", type=int, default=2, help="the number of ranks")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", required=True, help="the folder for the checkpoint")
    args = parser.parse_args(arguments)

    mesh = pc.init_mesh(tp=args.tp)
    if mesh.dp.size > 1:
        parser.error(f"a plain optimizer adds up no data ranks; pass --tp {mesh.world.size}")
    model = load(args.model)
    parallelize(model, mesh.tp)
    model.to(mesh.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    ids = tokenize(read_text(args.text), args.model).to(mesh.device)
    if len(ids) < 128:
        parser.error(f"the text has {len(ids)} tokens, and a batch takes 128")
    batches = ids.unfold(0, 128, 128).unflatten(1, (2, 64))
    for step in range(args.steps):
        batch = batches[step % len(batches)]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        data_parallel.clip_grad_norm_(
            model, 1.0, mesh=mesh
        )  # torch's own would see this rank's shards alone.
        optimizer.step()
        optimizer.zero_grad()
        if mesh.world.rank == 0:
            print(f"step {step + 1:3}  loss {loss.item():.4f}")
    ckpt.save(args.out, {"model": model, "optimizer": optimizer, "step": args.steps}, mesh=mesh)


if __name__ == "__main__":
    main()
