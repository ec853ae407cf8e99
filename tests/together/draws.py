"""Seeded draws of a model, its data and the layouts to train it at.

Each group of options has a generator of its own, so that a seed keeps its other draws when one is added.
"""

import random
from dataclasses import dataclass, replace
from itertools import product

import torch

from parallel_core import models
from parallel_core.transformer import Rotary

FAMILIES = ("dense", "moe", "bert", "t5")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v", "v_half")
VOCABULARY, SAMPLES = 37, 11
QK_CLIP = 2.5  # Some heads of these small models pass it, and some do not.


@dataclass(frozen=True)
class Layout:
    """Everything that may change the speed, and must not change the answer."""

    mesh: dict
    model: dict
    optimizer: dict
    microbatches: int
    batched: bool
    reduce_in_backward: bool
    save_in_background: bool
    fully_shard: dict | None = None
    max_tokens: int | None = None  # If given, `data.pack` makes the microbatches.


@dataclass(frozen=True)
class Case:
    seed: int
    config: object
    dtype: torch.dtype
    autocast: bool
    frozen: tuple
    length: int
    rows: str
    layouts: tuple
    muon: bool
    skip_grad_norms: tuple
    loss: dict
    adapters: dict | None
    trainable_only: bool
    qk_clip: float | None

    def batch(self, step, samples=range(SAMPLES)):
        """The model's arguments for some of a step's samples."""
        generator = torch.Generator().manual_seed(1000 * self.seed + step)

        def draw(high, *shape):
            return torch.randint(high, (SAMPLES, *shape), generator=generator)

        paired = isinstance(self.config, models.T5Config)
        answer = 5 if paired else self.length
        batch = {
            "input_ids": draw(VOCABULARY, self.length),
            "targets": draw(VOCABULARY, answer).masked_fill(draw(4, answer) == 0, -100),
            "sample_ids": torch.arange(SAMPLES) + SAMPLES * step,
        }
        cuts = 1 + draw(self.length - 1)
        if paired:
            batch["decoder_input_ids"] = draw(VOCABULARY, answer)
        if self.rows == "padded":
            batch["attention_mask"] = (torch.arange(self.length) <= cuts[:, None]).long()
            if not paired:
                batch["targets"].masked_fill_(batch["attention_mask"] == 0, -100)
        if self.rows == "prefixed":
            batch["prefix_lengths"] = cuts
        if isinstance(self.config, models.BertConfig) and self.rows != "packed":
            batch |= {"token_type_ids": draw(2, self.length), "pair_targets": draw(2)}
        batch = {key: value[list(samples)] for key, value in batch.items()}
        if self.rows == "packed":
            batch["cu_seqlens"] = _two_documents_a_row([int(cuts[i]) for i in samples], self.length)
            if paired:
                batch["decoder_cu_seqlens"] = _two_documents_a_row([1 + i % 4 for i in samples], answer)
        return batch

    def samples(self, step):
        """The same samples one by one, with no padding."""
        batch = self.batch(step)
        lengths = batch.pop("attention_mask", torch.ones_like(batch["input_ids"])).sum(1)
        return [
            {key: value[row, :length] if value.ndim == 2 else value[row] for key, value in batch.items()}
            for row, length in enumerate(lengths)
        ]


def _two_documents_a_row(cuts, length):
    return [0, *(row * length + end for row, cut in enumerate(cuts) for end in (cut, length))]


def draw_case(seed, world):
    rng, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    dtype, autocast = rng.choice(
        [(torch.float64, False)] * 4
        + [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False), (torch.float16, False)]
    )
    rounded, decoder = autocast or dtype.itemsize == 2, family in ("dense", "moe")
    config = _draw_config(rng, family, rounded)
    frozen = rng.choice([(), (), (), ("embedding",), ("embedding", "positions", "layers.0."), ("norm",)])
    length = rng.choice([7, 8, 13])
    rows = rng.choice(["whole", "padded", "packed", *(["prefixed"] if decoder else [])])
    layouts = tuple(_draw_layout(rng, family, world) for _ in range(2))
    layouts = _draw_offload(seed, layouts)
    layouts = _draw_dispatch(seed, layouts) if family == "moe" else layouts
    layouts = _draw_pairs(seed, layouts)
    if decoder:
        config = _vary_decoder(rng, config, rounded, prefixed=rows == "prefixed")
        if dtype != torch.float64:
            # A norm of a few small numbers, as of a delta net's first token, is nearly a step function: with the
            # usual epsilon, one fp32 rounding of the weights can move the exact gradient by 1e-4.
            config = replace(config, norm_eps=0.1)
    muon, skip_grad_norms = _draw_updates(seed, dtype)
    layouts = layouts if muon else _vary_sharding(seed, layouts, world)
    if family != "t5" and rows != "packed":
        layouts = _draw_packing(seed, layouts, length)
    loss = _some(random.Random(f"loss {seed}"), z_loss=0.05, label_smoothing=0.1, temperature=0.7)
    adapters, trainable_only = _draw_adapters(seed, family)
    clippable = muon and decoder and not (adapters or config.qk_norm or "layers.0." in frozen)
    clipped = clippable and any(spec.mixer != "gated_delta_net" for spec in config.layer_specs)
    return Case(
        *(seed, config, dtype, autocast, frozen, length, rows, layouts, muon, skip_grad_norms),
        *(loss, adapters, trainable_only, QK_CLIP if clipped else None),
    )


def _draw_packing(seed, layouts, length):
    rng = random.Random(f"packing {seed}")
    budgets = [None, None, None, length, 3 * length + 1]
    return tuple(replace(layout, max_tokens=rng.choice(budgets)) for layout in layouts)


def _draw_adapters(seed, family):
    """The options of `lora.apply` for one seed in three, and whether the checkpoint leaves the base out."""
    rng = random.Random(f"adapters {seed}")
    if rng.random() > 1 / 3:
        return None, False
    targets = rng.choice([None, None, "*attention.*", "*.0.*"])
    options = {"rank": rng.choice([1, 3]), "targets": targets, **_some(rng, alpha=5)}
    if family != "moe" or targets == "*attention.*":  # The adapters of experts take no dropout.
        options |= _some(rng, dropout=0.2)
    return options, rng.random() < 0.5


def _vary_sharding(seed, layouts, world):
    """One layout in four is fully sharded."""
    rng = random.Random(f"fully_shard {seed}")

    def vary(layout):
        data_ranks = world // (layout.mesh["tp"] * layout.mesh["pp"])
        options = {"reshard_after_forward": rng.choice([None, True, False])}
        options |= _some(rng, cpu_offload=True, replicas=2 - data_ranks % 2)
        return replace(layout, fully_shard=options) if rng.random() < 0.25 else layout

    return tuple(map(vary, layouts))


def _draw_updates(seed, dtype):
    """Whether Muon steps, and each step's `skip_grad_norm`.

    Below float64, Muon's iteration runs in bf16, whose rounding would hide an error in the other updates.
    """
    rng = random.Random(f"steps {seed}")
    muon = rng.random() < 0.5 and dtype == torch.float64
    return muon, rng.choice([(None,) * 4, (None,) * 4, (1e-6, 1e6, 1e6, 1e6), (1e6, 1e6, 1e-6, None)])


def _draw_offload(seed, layouts):
    rng = random.Random(f"offload {seed}")
    choices = [{}, {}, {}, {"offload": True}, {"offload": True}, {"offload": True, "offload_layers": 1}]
    return tuple(replace(layout, model=layout.model | rng.choice(choices)) for layout in layouts)


def _draw_dispatch(seed, layouts):
    """Chunks of tokens, and nodes, which may be unequal."""
    rng = random.Random(f"dispatch {seed}")

    def vary(layout):
        mesh = layout.mesh | rng.choice([{}, *({"node_size": size} for size in (2, 3, 4))])
        return replace(layout, mesh=mesh, model=layout.model | {"expert_chunks": rng.choice([1, 2, 3])})

    return tuple(map(vary, layouts))


def _draw_pairs(seed, layouts):
    """`dual_pipe_v`, most often where there are all-to-alls."""
    rng = random.Random(f"pairs {seed}")

    def vary(layout):
        spread = layout.mesh.get("ep", 1) * layout.mesh.get("expert_tp", 1) > 1
        if rng.random() > (0.4 if spread or layout.model.get("context_parallel") == "all_to_all" else 0.05):
            return layout
        model = {name: value for name, value in layout.model.items() if name != "chunks"}
        # With fewer microbatches, some ranks would have no pair.
        count = max(layout.microbatches, layout.mesh["pp"] + 1)
        return replace(layout, model=model | {"schedule": "dual_pipe_v"}, microbatches=count)

    return tuple(map(vary, layouts))


def _draw_config(rng, family, rounded):
    """`rounded` leaves out the step functions, top-k and ReLU, at which a rounding error becomes a large one."""

    def flip(*names):
        return {name: rng.random() < 0.5 for name in names}

    sizes = {"vocab_size": VOCABULARY, "hidden": 18, "ffn_hidden": 23, "layers": rng.choice([1, 2, 3])}
    sizes |= {"hidden_dropout": rng.choice([0, 0.2]), "attention_dropout": rng.choice([0, 0, 0.2])}
    sizes |= flip("tie_embeddings")
    if family == "t5":
        activation = "gelu_tanh" if rounded else rng.choice(["relu", "gelu_tanh"])
        extra = flip("gated", "cross_attention_bias", "scale_output") | {"activation": activation}
        return models.T5Config(**sizes, **extra, decoder_layers=2, heads=9, head_dim=4, buckets=8)
    sizes |= {"max_positions": 16, "init_std": 0.2}
    if family == "bert":
        return models.BertConfig(**sizes, **flip("post_norm"), heads=9)
    sizes["heads"], sizes["kv_heads"] = rng.choice([(8, 2), (9, 9), (10, 1)])
    sizes |= flip("qk_norm", "gated", "qkv_bias", "out_bias", "mlp_bias")
    sizes |= rng.choice([{}, {"rotary": None, "norm": "layer", "activation": "gelu"}])
    if family == "moe":
        experts = rng.choice([3, 5, 8])
        sizes["moe"] = models.MoEConfig(
            num_experts=experts,
            top_k=experts if rounded else rng.choice([2, 3]),
            ffn_hidden=11,
            shared_ffn_hidden=rng.choice([None, 9]),
            layer_ids=rng.choice([None, (0,), (sizes["layers"] - 1,)]),
            scoring=rng.choice(["softmax", "sigmoid"]),
            balance_loss=0.1,
            z_loss=rng.choice([0, 0.01]),
            bias_rate=rng.choice([0, 0.05]),
            **flip("renormalize"),
        )
    return models.DecoderConfig(**sizes, head_dim=4)


def _some(rng, **options):
    """Each option, two times in five."""
    return {name: value for name, value in options.items() if rng.random() < 0.4}


def _vary_decoder(rng, config, rounded, prefixed):
    """Chunks, the delta net and multi-token prediction take no prefixes."""
    changes = _some(rng, embedding_scale=2.0, residual_scale=0.7, logit_scale=0.5, logit_softcap=1.5)
    changes |= _some(rng, qk_norm_over="all_heads")
    if config.norm == "rms":
        changes |= _some(rng, norm_gain="one_plus_weight")
    if not prefixed:
        changes |= _some(rng, mtp_layers=rng.choice([1, 1, 2]))
    if config.rotary is not None:
        pairs = {"short_factors": (1.0, 1.5), "long_factors": (2.0, 3.0)}
        scaling = rng.choice([{}, {"scaling": "yarn", "truncate": False}, {"scaling": "longrope", **pairs}])
        scaling |= {"factor": 3.0, "original_length": 6} if scaling else {}
        changes["rotary"] = Rotary(20.0, **scaling, **_some(rng, interleaved=True))
    if config.moe is not None:
        changes["moe"] = _vary_experts(rng, config, rounded)
    specs = [_draw_layer(rng, config, prefixed) for _ in range(config.layers)]
    return replace(config, **changes, layer_specs=specs)


def _vary_experts(rng, config, rounded):
    moe = config.moe
    changes = _some(rng, route_scale=2.5, logit_bias=True, choice_bias=True, score_before_experts=True)
    if moe.shared_ffn_hidden:
        changes |= _some(rng, shared_gate=True)
    if config.gated and config.activation == "silu":  # A clamp's gradient is a step function.
        changes |= _some(rng, swiglu_alpha=1.702, swiglu_offset=1.0, swiglu_limit=None if rounded else 0.5)
    if moe.num_experts == 8 and not rounded:
        changes |= rng.choice(
            [{}, {"expert_groups": 2, "top_groups": 1}, {"expert_groups": 4, "top_groups": 2}]
        )
    return replace(moe, **changes)


def _draw_layer(rng, config, prefixed):
    mixer = rng.choice(["attention", "attention", "latent_attention", *["gated_delta_net"] * (not prefixed)])
    if mixer == "latent_attention":
        options = {
            "kv_rank": 5,
            "head_dim": 7,
            "rotary_dim": 4,
            "value_dim": 5,
            "q_rank": rng.choice([None, 6]),
        }
    elif mixer == "gated_delta_net":
        options = {
            "key_heads": config.kv_heads,
            "key_dim": 8,
            "value_dim": 7,
            "conv_size": rng.choice([2, 4]),
        }
    else:
        options = rng.choice([{}, {"window": 3}, {"window": 5} if prefixed else {"chunk": 3}])
        options |= _some(rng, softcap=1.0, sinks=True, output_gate=True, rotary={"fraction": 0.5})
        options |= {"position_scale_length": 3, **_some(rng, position_scale=0.5)}
        if config.qk_norm:
            options |= _some(rng, qk_norm_gain="none", qk_norm_after_rotary=True)
    order = rng.choice(["pre", "pre", "post", "sandwich", "output"])
    return models.LayerSpec(mixer=mixer, mixer_options=options, norm_order=order)


def _splits(total, *axes):
    """Every way to give the axes sizes whose product divides `total`."""
    sizes = [n for n in range(1, total + 1) if total % n == 0]
    ways = product(sizes, repeat=len(axes))
    return [dict(zip(axes, way, strict=True)) for way in ways if total % torch.Size(way).numel() == 0]


def _draw_layout(rng, family, world):
    def coin():
        return rng.random() < 0.5

    ways = _splits(world, "tp", "pp", *(["cp"] if family in ("dense", "moe") else []))
    # Layouts that mix more axes come up more often.
    axes = [sum(n > 1 for n in way.values()) + (torch.Size(way.values()).numel() < world) for way in ways]
    (mesh,) = rng.choices(ways, [count**2 for count in axes])
    if family == "moe":
        mesh |= rng.choice(_splits(world // mesh["pp"], "ep", "expert_tp"))
    model = {
        "schedule": rng.choice(SCHEDULES),
        "recompute": rng.choice(["none", "selective", "full"]),
        "attention_scores": rng.choice(["auto", "explicit"]),
        "sequence_parallel": rng.random() < 0.7,
    }
    if model["schedule"] in ("gpipe", "interleaved", "zero_bubble"):
        model["chunks"] = rng.choice([1, 2, 3])
    if model["recompute"] != "none" and coin():
        model["recompute_layers"] = 1
    if model["sequence_parallel"]:
        model |= {"overlap_gather": coin(), "overlap_scatter": coin()}
    if mesh.get("cp", 1) > 1:
        model["context_parallel"] = rng.choice(["ring", "all_to_all"])
    optimizer = rng.choice([{}, {"overlap_gather": True}, {"shard_state": False}])
    optimizer |= {"bucket_bytes": rng.choice([4000, 1 << 20])}
    return Layout(mesh, model, optimizer, rng.choice([1, 2, 2, 3, 5]), coin(), coin(), coin())


def features(case):
    """The names of the larger things that a case exercises."""
    found = {type(case.config).__name__, case.rows, *case.loss}
    found |= {name for name in ("muon", "qk_clip", "adapters", "trainable_only") if getattr(case, name)}
    found |= {name for name in ("moe", "mtp_layers") if getattr(case.config, name, None)}
    for spec in getattr(case.config, "layer_specs", None) or ():
        found |= {spec.mixer, *spec.mixer_options}
    for layout in case.layouts:
        found |= {axis for axis, size in layout.mesh.items() if size > 1}
        found |= {value if isinstance(value, str) else name for name, value in layout.model.items() if value}
        found |= {"fully_shard"} if layout.fully_shard is not None else set()
        found |= {"pack"} if layout.max_tokens else set()
    return found
