"""`poolq.torch`. It is skipped without PyTorch."""

import dataclasses
import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from unittest import mock

import pytest

import poolq
from poolq import Pooling
from poolq_shared.host import threads
from poolq_worker.engine import background
from poolq_worker.engine.cpu import backend as cpu_backend
from tests import strategies

torch = pytest.importorskip("torch")
poolq_torch = pytest.importorskip("poolq.torch")
text_of = pytest.importorskip("poolq.torch.operators").text_of
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
MODES = [mode for mode in strategies.MODES if mode != "mode"]
MEAN = Pooling("average", output_size=1, layout="NWC", normalize="l2")


def tokens(device, dtype=torch.float64, shape=(3, 7, 4)):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    mask = torch.ones(shape[:2], dtype=torch.int64)
    mask[0, 4:] = mask[1, :2] = 0
    return x.to(device, dtype).requires_grad_(), mask.to(device)


def by_hand(x, mask):
    mean = (x.double() * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
    return torch.nn.functional.normalize(mean, dim=-1).to(x.dtype)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_stay_on_their_device_and_in_their_type(device, dtype):
    x, mask = tokens(device, dtype)
    y = poolq_torch.Pool(MEAN)(x, mask)
    torch.testing.assert_close(y, by_hand(x, mask))
    weights = torch.arange(4, device=device)
    torch.testing.assert_close(
        *(torch.autograd.grad((each * weights).sum(), x)[0] for each in (y, by_hand(x, mask)))
    )


@on_each_device
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "settings",
    [{"output_size": 1, "normalize": "l2", "skip_first": 1}, {"kernel": 3, "stride": 2, "pad": 1}],
)
def test_gradients_match_finite_differences(device, mode, settings):
    (x, mask), pooling = tokens(device), Pooling(mode, layout="NWC", **settings)
    for own in (mask, None):
        assert torch.autograd.gradcheck(
            lambda x, own=own: poolq_torch.pool(x, pooling, mask=own).nan_to_num(),
            x,
            nondet_tol=1e-12,  # A kernel may take over from NumPy between two calls.
        )


@on_each_device
@pytest.mark.parametrize("mode", MODES)
def test_nan_under_the_mask_reaches_no_gradient(device, mode):
    x, mask = tokens(device)
    x = x.detach().masked_fill(mask[..., None] == 0, torch.nan).requires_grad_()
    poolq_torch.pool(x, dataclasses.replace(MEAN, mode=mode), mask=mask).sum().backward()
    assert x.grad.isfinite().all()
    assert not x.grad[mask == 0].any()


@on_each_device
def test_max_pooling_equals_pytorchs(device):
    x = (
        torch.randn(2, 3, 9, 8, device=device)
        .to(memory_format=torch.channels_last)
        .requires_grad_()
    )
    ours, theirs = (
        poolq_torch.pool(x, Pooling("max", 3, stride=2, pad=1)),
        torch.max_pool2d(x, 3, 2, 1),
    )
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))


@on_each_device
def test_it_compiles_whole_and_once_for_all_lengths(device):
    counter = pytest.importorskip("torch._dynamo.testing").CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x, pooling, mask: poolq_torch.pool(x * 2, pooling, mask=mask),
        backend=counter,
        fullgraph=True,
        dynamic=True,
    )
    for shape in ((3, 7, 4), (5, 9, 4), (6, 30, 4)):
        x, mask = tokens(device, shape=shape)
        pair = compiled(x, MEAN, mask), by_hand(x, mask)
        torch.testing.assert_close(*pair)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in pair))
    assert counter.frame_count == 1
    other = Pooling("max", 2, layout="NWC", nodata=float("nan"))
    torch.testing.assert_close(compiled(x, other, None), poolq_torch.pool(x * 2, other))


@on_each_device
def test_the_operator_is_registered_as_pytorch_demands(device):
    x, mask = tokens(device)
    found = torch.library.opcheck(torch.ops.poolq.pool, (x, text_of(MEAN), mask))
    assert set(found.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_and_copies_nothing():
    x = torch.zeros(64, 512, 768, device="cuda")
    poolq_torch.pool(x, MEAN)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        x += 1
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = poolq_torch.pool(x, MEAN)
        assert not stream.query()
        assert torch.cuda.max_memory_allocated() - before <= 2 * y.nbytes
    stream.synchronize()
    torch.testing.assert_close(y, torch.full_like(y, 768**-0.5))


@on_each_device
@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(5, 7, 70), (3, 900, 400)])
def test_any_bit_of_a_masks_integer_keeps_its_token(device, kind, shape):
    x, mask = tokens(device, torch.float32, shape)
    high = mask.to(kind) << (8 * kind.itemsize - 2)
    for pooling in (MEAN, Pooling("max", 3, stride=1, layout="NWC")):
        found, wanted = (poolq_torch.pool(x.detach(), pooling, mask=m) for m in (high, mask > 0))
        torch.testing.assert_close(found, wanted, equal_nan=True)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.int64, torch.bool, torch.float32])
def test_without_autograd_it_gives_the_same(device, dtype, kind):
    x, mask = tokens(device, dtype, (5, 7, 70))
    for poolings in (
        MEAN,
        [dataclasses.replace(MEAN, normalize=None), Pooling("max", 2, layout="NWC")],
    ):
        for own in (mask.to(kind), mask.T.contiguous().T, None):
            # A kernel that took over from NumPy between the two would round otherwise.
            with background.lock if device == "cpu" else nullcontext():
                found, wanted = (
                    poolq_torch.pool(each, poolings, mask=own) for each in (x.detach(), x)
                )
            torch.testing.assert_close(found, wanted, atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(poolq_torch.pool(x.detach(), MEAN, mask=mask), by_hand(x, mask))
    mapped = torch.vmap(lambda each: poolq_torch.pool(each, MEAN))(x.detach()[None])
    torch.testing.assert_close(mapped[0], poolq_torch.pool(x, MEAN))


@pytest.mark.parametrize("derive", ["jvp", "jacfwd"])
def test_a_forward_mode_derivative_is_refused_and_not_zero(derive):
    x, layer = torch.ones(1, 3, 2), poolq_torch.Pool(MEAN)
    with pytest.raises(poolq.Unsupported, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,)) if derive == "jvp" else torch.func.jacfwd(layer)(x)


def test_an_array_is_refused():
    with pytest.raises(poolq.ParameterMismatch, match=r"poolq\.pool"):
        poolq_torch.pool([1, 2], MEAN)


def test_on_the_cpu_the_work_is_shared_among_pytorchs_own_threads(monkeypatch):
    x, mask = tokens("cpu", torch.float32, (64, 64, 512))
    seen, both, run_share = set(), threading.Barrier(2), cpu_backend._run_share

    def watched(launch, *rest):
        if launch.most_threads > 1 and threading.get_native_id() not in seen:
            seen.add(threading.get_native_id())
            both.wait(30)
        return run_share(launch, *rest)

    monkeypatch.setattr(cpu_backend, "_run_share", watched)
    monkeypatch.setattr(cpu_backend.CpuBackend, "_is_due", lambda *_: True)
    monkeypatch.setattr(threads, "on_a_spare_thread", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.testing.assert_close(poolq_torch.pool(x, MEAN, mask=mask), by_hand(x, mask))
    assert len(seen) == 2

    monkeypatch.setattr(cpu_backend, "_run_share", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        poolq_torch.pool(x, MEAN, mask=mask)
    assert threads.lent_team.get() is None


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    program = """
import os, signal, torch, poolq, poolq.torch
torch.set_num_threads(2)
x, whole = torch.ones(64, 64, 512), poolq.Pooling("sum", output_size=1, layout="NWC")
poolq.torch.pool(x, whole)
if os.fork() == 0:
    signal.alarm(20)
    print(poolq.torch.pool(x, whole).numpy().mean(), flush=True)
    os._exit(0)
os.wait()
"""
    environment = os.environ | {"POOLQ_COMPILE": "always"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"64.0\n"
