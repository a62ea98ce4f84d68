"""Every CUDA strategy past 2**31 elements, against a closed form."""

import pytest

from poolq_worker.engine.interface import Operands
from tests.unit.worker.engine.cuda.harness import axis, indexed, problem_of

pytestmark = pytest.mark.gpu
SIZE = 2**31 + 2**28


@pytest.fixture(autouse=True)
def _free_memory():
    import cupy

    yield
    cupy.get_default_memory_pool().free_all_blocks()


def run(problem, x, mask=None, indices=None):
    import cupy

    from poolq_worker.engine.cuda.backend import CudaBackend

    y = cupy.zeros(problem.in_shape if problem.backward else problem.out_shape, problem.out_dtype)
    return CudaBackend().run(problem, Operands(x, y, mask, indices)), y.ravel()


def ending_in(dtype, size, usual, last, count=1):
    import cupy

    array = cupy.full(size, usual, dtype)
    array[-count:] = last
    return array


def assert_ends_in(array, usual, last):
    assert array[-1].item() == last
    assert all(
        (array[:-1][at : at + 2**28] == usual).all() for at in range(0, array.size - 1, 2**28)
    )


@pytest.mark.parametrize("kernel", [2, 2**12, 2**28])
def test_max_reaches_the_last_element(kernel):
    _, y = run(problem_of("max", "uint8", 1, [axis(SIZE, kernel)]), ending_in("uint8", SIZE, 1, 7))
    assert_ends_in(y, 1, 7)


@pytest.mark.parametrize(
    ("kernel", "index_mode"), [(8, "mask"), (8, "image"), (SIZE, "image"), (SIZE, "mask")]
)
def test_indices_reach_the_last_element(kernel, index_mode):
    problem = problem_of("min", "int8", 1, [axis(SIZE, kernel)], **indexed(index_mode, "uint32"))
    indices = ending_in("uint32", SIZE // kernel, 9, 9)
    _, y = run(problem, ending_in("int8", SIZE, 1, -7), indices=indices)
    assert_ends_in(y, 1, -7)
    assert int(indices[-1]) == (SIZE if index_mode == "image" else kernel) - 1


@pytest.mark.parametrize(
    ("mode", "wanted"), [("sum", 2 * SIZE - 6), ("gem", 2), ("lp", (2 * SIZE - 6) ** 0.4 * 2**0.6)]
)
def test_mask_reaches_the_last_element(mode, wanted):
    problem = problem_of(mode, "uint8", 1, [axis(SIZE, SIZE)], p=2.5, mask_inner=1)
    _, y = run(problem, ending_in("uint8", SIZE, 2, 255, 3), ending_in(bool, SIZE, True, False, 3))
    assert y.item() == pytest.approx(wanted, rel=0 if mode == "sum" else 1e-5)


@pytest.mark.parametrize(
    ("name", "kernel"), [("votes", 4), ("census", 2**12), ("census_parts", SIZE)]
)
def test_mode_reaches_the_last_element(name, kernel):
    x = ending_in("uint8", SIZE, 1, 7, kernel // 2 + 1)
    ran, y = run(problem_of("mode", "uint8", 1, [axis(SIZE, kernel)]), x)
    assert ran == f"cuda.{name}"
    assert_ends_in(y, 1, 7)


@pytest.mark.parametrize(("name", "kernel"), [("patches", 8), ("elements", 128)])
def test_backward_reaches_the_last_element(name, kernel):
    problem = problem_of(
        "max", "float16", 1, [axis(SIZE, kernel)], backward=True, **indexed("mask", "uint8")
    )
    indices = ending_in("uint8", SIZE // kernel, 0, kernel - 1)
    ran, y = run(problem, ending_in("float16", SIZE // kernel, 1, 7), indices=indices)
    assert ran == f"cuda.{name}"
    assert_ends_in(y[::kernel], 1, 0)
    assert_ends_in(y[kernel - 1 :: kernel], 0, 7)
