import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import tensor_parallel as tp


def site(group=None, **options):
    dropout = pc.Dropout(0.5, group=group, **options)
    pc.initialize(dropout, seed=1)
    return dropout


@pytest.mark.world(2, 4)
@pytest.mark.parametrize("recompute", [False, True])
def test_the_mask_is_that_of_one_process(mesh, recompute):
    torch.manual_seed(mesh.tp.rank)
    keys = pc.token_keys(torch.tensor([4, 9]), torch.arange(8)[:, None])
    expected = site()(torch.ones(8, 2, 50), keys)
    assert set(expected.unique().tolist()) == {0, 2}
    x = torch.ones(8, 2, 50, requires_grad=True)
    dropout = site(mesh.tp, sequence_parallel=True)
    arguments = (tp.scatter_tokens(x, mesh.tp), tp.scatter_tokens(keys, mesh.tp))
    out = tp.gather_tokens(
        checkpoint(dropout, *arguments, use_reentrant=False) if recompute else dropout(*arguments), mesh.tp
    )
    out.sum().backward()
    assert torch.equal(out, expected)
    assert torch.equal(x.grad, expected)


@pytest.mark.world(4)
def test_with_no_keys_masks_agree_across_tp_and_differ_across_data_ranks_and_calls(make_mesh):
    mesh = make_mesh(tp=2)
    torch.manual_seed(mesh.world.rank)
    unseeded = pc.Dropout(0.5, group=mesh.tp)
    for dropout in (site(mesh.tp), unseeded):
        masks = tp.gather_tokens(dropout(torch.ones(1, 200)), mesh.world)
        assert torch.equal(masks[0], masks[1])
        assert torch.equal(masks[2], masks[3])
        assert not torch.equal(masks[0], masks[2])
        assert not torch.equal(dropout(torch.ones(1, 200))[0], masks[mesh.world.rank])


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_no_keys_a_recomputation_repeats_its_own_pass(reentrant):
    dropout, inputs = site(), [torch.ones(3, 40, requires_grad=True) for _ in range(3)]
    outputs = [checkpoint(lambda x: dropout(x).square() / 4, x, use_reentrant=reentrant) for x in inputs]
    for index in (1, 0, 2):
        outputs[index].sum().backward()
        assert torch.equal(inputs[index].grad, 2 * outputs[index])
    plain = site()
    assert torch.equal([plain(torch.ones(3, 40)) for _ in range(4)][-1], dropout(torch.ones(3, 40)))


def test_a_recomputation_that_can_not_be_placed_is_refused():
    dropout, x = site(), torch.ones(3, 4, requires_grad=True)
    out = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=False, preserve_rng_state=False)
    with pytest.raises(pc.ConfigError, match="Pass sample ids"):
        out.sum().backward()


def test_sites_seeds_samples_and_positions_draw_independent_masks():
    def masks(seed):
        sites = nn.ModuleList([pc.Dropout(0.5), pc.Dropout(0.5)])
        pc.initialize(sites, seed=seed)
        keys = pc.token_keys(torch.arange(3)[:, None], torch.arange(3))
        return torch.cat([dropout(torch.ones(3, 3, 20_000), keys).flatten(0, 1) for dropout in sites])

    rows = torch.cat([masks(0), masks(1)])
    assert (rows.mean(1) - 1).abs().max() < 0.03
    assert (torch.corrcoef(rows) - torch.eye(36)).abs().max() < 0.035


def test_bad_arguments_are_refused():
    with pytest.raises(pc.ConfigError, match="between 0 and 1"):
        pc.Dropout(1.5)
    with pytest.raises(pc.InputError, match="int64"):
        pc.token_keys(torch.ones(2), torch.arange(2))
