import pytest
import torch
import torch.nn.functional as F

from ops import dispatch
from ops.dispatch import attention, dropout

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_like_double(ours, reference, inputs, dtype, roundings=1):
    """The output and the gradients are those of float64 arithmetic, rounded about once."""
    narrow = [tensor.to(dtype).requires_grad_() for tensor in inputs]
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    found, wanted = ours(*narrow), reference(*wide)
    grad = torch.randn_like(found)
    found, wanted = (
        (found, *torch.autograd.grad(found, narrow, grad)),
        (wanted, *torch.autograd.grad(wanted, wide, grad.double())),
    )
    for one, other in zip(found, wanted, strict=True):
        assert one.dtype == dtype
        assert (one - other).norm() <= max(1e-5, roundings * torch.finfo(dtype).eps / 2) * other.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [(3, 5), (600,)])
def test_linear(dtype, rows, device):
    inputs = [torch.randn(shape, device=device) for shape in ((*rows, 256), (301, 256), (301,))]
    assert_like_double(dispatch.linear, F.linear, inputs, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_norm_and_embedding_sum_many_rows_without_loss(dtype, device):
    inputs = [torch.randn(shape, device=device) for shape in ((4000, 16), (16,), (16,))]
    assert_like_double(
        lambda x, w, b: dispatch.layer_norm(x, [16], w, b), lambda x, w, b: F.layer_norm(x, [16], w, b), inputs, dtype
    )
    ids = torch.randint(3, (4000,), device=device)
    assert_like_double(
        lambda w: dispatch.embedding(ids, w),
        lambda w: F.embedding(ids, w),
        [torch.randn(5, 16, device=device)],
        dtype,
    )


def test_a_few_rows_through_a_large_layer(monkeypatch):
    monkeypatch.setattr(dispatch, "_ONEDNN_DECODES", dispatch._HAS_ONEDNN)
    inputs = [torch.randn(shape) for shape in ((8, 512), (1024, 512), (1024,))]
    assert_like_double(dispatch.linear, F.linear, inputs, torch.float32)


def test_a_half_product_still_overflows():
    big = torch.full((4, 64), 100.0, dtype=torch.float16)
    assert dispatch.linear(big, big).isinf().all()


def test_saved_activations_stay_half():
    saved = []
    x, weight = (torch.randn(shape).half().requires_grad_() for shape in ((1, 2, 8, 16), (16, 16)))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = dispatch.linear(x, weight)
        attention(y, y, y, dropout_p=0.1)
    assert {tensor.dtype for tensor in saved if tensor.is_floating_point()} == {torch.float16}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(17, 17), (300, 300), (130, 200), (200, 130)])
def test_attention(dtype, causal, queries, keys, device):
    inputs = [torch.randn(2, 3, length, 8, device=device) for length in (queries, keys, keys)]
    ours, stock = (
        lambda q, k, v, f=f: f(q, k, v, is_causal=causal) for f in (attention, F.scaled_dot_product_attention)
    )
    assert_like_double(ours, stock, inputs, dtype, roundings=1 if device.type == "cpu" else 4)


def test_a_query_that_sees_no_key_gets_zeros_as_in_pytorch():
    visible = torch.ones(6, 6, dtype=torch.bool).tril() & (torch.arange(6) > 1)
    ours, stock = (lambda q, k, v, f=f: f(q, k, v, visible) for f in (attention, F.scaled_dot_product_attention))
    assert_like_double(ours, stock, list(torch.randn(3, 1, 2, 6, 8)), torch.float16)


@pytest.mark.parametrize("by_mask", [False, True])
@pytest.mark.parametrize("length", [200, 300], ids=["probabilities kept", "computed again"])
def test_attention_dropout_has_the_gradient_of_its_own_mask(by_mask, length):
    causal = torch.ones(length, length, dtype=torch.bool).tril()

    def seeded(q, k, v):
        torch.manual_seed(5)
        return attention(q, k, v, causal if by_mask else None, 0.25, not by_mask)

    q, k, v = (torch.randn(1, 2, length, 8) for _ in range(3))
    kept = seeded(q, k, torch.eye(length).expand(1, 2, length, length)) > 0
    assert kept.sum() / (2 * causal.sum()) == pytest.approx(0.75, abs=0.01)

    def plain(q, k, v):
        return ((q @ k.mT / 8**0.5).masked_fill(~causal, -torch.inf).softmax(-1) * kept / 0.75) @ v

    assert_like_double(seeded, plain, [q, k, v], torch.float32)


def test_dropout_keeps_its_distribution_and_follows_the_generator():
    ones, state = torch.ones(1000, 1001), torch.get_rng_state()
    first, second = dropout(ones, 0.1), dropout(ones, 0.1)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert first.mean() == pytest.approx(1, abs=0.002)
    for one, other in ((first, second), (first[:, 1:], first[:, :-1])):
        assert ((one == 0) & (other == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.set_rng_state(state)
    assert torch.equal(dropout(ones, 0.1), first)
    assert dropout(ones, 0.1, training=False) is ones
