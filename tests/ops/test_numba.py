"""What is particular to the CPU kernels: tiles, threads, instruction sets and the code cache."""

import ctypes
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.test_numba_ops import SPECS, check_kernel
from tests.support.kernels import CPU, DEVICE, DTYPES, copied
from tests.support.processes import run_python
from turnout.ops.cpu import program, threads
from turnout.ops.cpu.panels_code import MIN_TOKENS, PANEL
from turnout.ops.cpu.strips_code import STRIP
from turnout.ops.cpu.vectors_code import LANES
from turnout.ops.linear import numba as linear_numba
from turnout.ops.linear import torch as linear_torch
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.mxfp4_moe import numba as moe_numba
from turnout.ops.mxfp4_moe.format import Projection, unpack
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec

HALVES = [torch.bfloat16, torch.float16]


def linear_spec(outputs, inputs, weight_dtype=torch.bfloat16, dtype=torch.float32, bias=True):
    return LinearSpec(
        dtype=dtype, outputs=outputs, inputs=inputs, weight_dtype=weight_dtype, bias=bias
    )


def check_linear(spec, tokens, provider=linear_numba, device=CPU):
    """Requires the exact result, rounded once: small whole numbers sum exactly in any order."""
    x, weight, bias, _ = LINEAR.sample(spec, tokens, device.torch)
    for operand in (x, weight, bias) if spec.bias else (x, weight):
        operand.random_(-8, 9)
    expected = x.double() @ weight.double().T + (bias if spec.bias else 0)
    actual = provider.KERNEL.bind(spec, device)(x, weight, bias)
    torch.testing.assert_close(actual, expected.to(spec.dtype), rtol=0, atol=0)


def check_experts(spec, arguments):
    """Requires the reference's float32 result, but for the sums' order and the last rounding."""
    expected = MXFP4_MOE.reference(spec, CPU)(*copied(arguments, torch.float32))
    actual = moe_numba.KERNEL.bind(spec, CPU)(*arguments)
    assert actual.dtype == spec.dtype
    rounding = torch.finfo(spec.dtype).eps / 2
    sums = 1e-5 * expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(actual.float(), expected, rtol=rounding, atol=sums, equal_nan=True)


def check_every_weight(dtype):
    """Checks each of the 65,536 values, once inside a block and once after the last."""
    values = torch.arange(1 << 16).to(torch.uint16).view(dtype)
    linear = linear_numba.KERNEL.bind(linear_spec(1 << 16, 33, dtype, bias=False), CPU)
    for column in (21, 32):
        weight = torch.zeros(1 << 16, 33, dtype=dtype)
        weight[:, column] = values
        actual = linear(torch.ones(5, 33), weight)
        torch.testing.assert_close(
            actual, values.float().expand(5, -1), rtol=0, atol=0, equal_nan=True
        )


def check_every_rounding(dtype):
    """Checks the rounding of products that give ties, subnormal numbers and overflow.

    A product of two 16-bit values is exact in float32.
    """
    weight = torch.arange(1 << 16).to(torch.uint16).view(dtype)[:, None]
    x = torch.tensor([[1.0], [1.5], [-0.3], [77.0]], dtype=dtype)
    linear = linear_numba.KERNEL.bind(linear_spec(1 << 16, 1, None, dtype, bias=False), CPU)
    actual = linear(x, weight)
    torch.testing.assert_close(
        actual, (x.float() * weight.float().T).to(dtype), rtol=0, atol=0, equal_nan=True
    )


def check_every_code_and_scale():
    """Checks that every MXFP4 code widens exactly at every scale.

    Expert 0 makes its first inner value exactly 1, so the result is the first column of `down`.
    """
    spec = MoeSpec(dtype=torch.float32, experts=1, top_k=1, hidden=4096, inner=32, alpha=100.0)
    x, logits, gate_up, down = MXFP4_MOE.sample(spec, 5, CPU.torch)
    for tensor in (gate_up.blocks, gate_up.bias, down.blocks, down.bias):
        tensor.zero_()
    gate_up.bias[0, 0] = 1
    down.blocks[0, :, 0, 0] = torch.arange(4096) % 16
    down.scales[0, :, 0] = (torch.arange(4096) // 16).clamp(max=254)
    expected = unpack(down.blocks, down.scales)[0, :, 0]
    actual = moe_numba.KERNEL.bind(spec, CPU)(x, logits, gate_up, down)
    torch.testing.assert_close(actual, expected.expand(5, -1), rtol=0, atol=0)


def check_strips():
    """Checks whole strips, and tokens left to tiles, with every remainder of a strip's rows."""
    for outputs in (*range(1, 8), 131):
        for inputs in (1, 32, 1100):
            for tokens in (STRIP - 1, STRIP, STRIP + 1, 2 * STRIP, 2 * STRIP + 5):
                check_linear(linear_spec(outputs, inputs), tokens)
    gated = replace(linear_spec(262, 100), activation="swiglu")
    check_kernel(LINEAR, gated, 2 * STRIP + 5)


def before_a_forbidden_page(tensor):
    """Returns a copy of the tensor that ends where a page that cannot be read begins."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    last_page = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(last_page, mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def check_bounds(dtype):
    """Checks that `linear` reads nothing past its tensors. Such a read kills the process."""
    for outputs, inputs in ((1, 32), (17, 64), (50, 33)):
        spec = linear_spec(
            outputs, inputs, None if dtype == torch.bfloat16 else torch.bfloat16, dtype
        )
        linear = linear_numba.KERNEL.bind(spec, CPU)
        for tokens in (1, 5, 17, 49):
            arguments = LINEAR.sample(spec, tokens, CPU.torch)[:3]
            assert torch.equal(linear(*map(before_a_forbidden_page, arguments)), linear(*arguments))


def check_instruction_set(whole_step):
    """Checks the kernels in a fresh process, since Numba chooses its target once."""
    spec = MoeSpec(dtype=torch.float32, experts=3, top_k=2, hidden=1056, inner=96)
    for tokens in (*range(1, 10), 19, 77):
        check_linear(
            linear_spec(29, 1100, *([torch.bfloat16] if whole_step else [None, torch.float16])),
            tokens,
        )
        check_experts(spec, MXFP4_MOE.sample(spec, tokens, CPU.torch))
    check_every_code_and_scale()
    if whole_step:
        for name in ("LayerNorm", "MRoPE", "sliding decode", "sliding prefill", "sampling"):
            check_kernel(*SPECS[name], 131)
    else:  # which has no instructions for float16
        check_every_rounding(torch.float16)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("inputs", [1, 31, 32, 33, 1024, 1056, 2100])
@pytest.mark.parametrize("outputs", [1, 7, 12, 131])
def test_linear_takes_every_remainder_of_a_tile(outputs, inputs):
    for tokens in (*range(10), 19):
        check_linear(linear_spec(outputs, inputs), tokens)


@pytest.mark.parametrize("inputs", [1, 32, 192, 224, 1100])
@pytest.mark.parametrize("outputs", [1, LANES, LANES + 1, PANEL - 1, PANEL, PANEL + 1, 131])
def test_linear_takes_every_remainder_of_a_panel(outputs, inputs):
    for tokens in range(MIN_TOKENS - 1, MIN_TOKENS + 9):
        check_linear(linear_spec(outputs, inputs), tokens)


@pytest.mark.parametrize("inputs", [1, 32, 100, 1100])
@pytest.mark.parametrize("outputs", [1, 15, 16, 17, 48, 131])
def test_linear_takes_every_remainder_of_an_amx_square(outputs, inputs):
    for tokens in (4, 5, 7, 15, 16, 17, 48, 49, 64, 65, 130):
        check_linear(linear_spec(outputs, inputs, None, torch.bfloat16), tokens)


def test_amx_is_left_alone_when_the_system_refuses_it():
    """Nothing else in this process asks for the unit, so using it would be fatal."""
    code = "from tests.ops.test_numba import *; torch.cpu._init_amx = lambda: False;"
    done = run_python("-c", code + "check_linear(linear_spec(37, 64, None, torch.bfloat16), 20)")
    assert done.returncode == 0, done.stderr


def test_linear_reads_nothing_past_its_tensors():
    checks = "check_bounds(torch.float32); check_bounds(torch.bfloat16)"
    done = run_python("-c", f"from tests.ops.test_numba import *; {checks}")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (None, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize(
    ("outputs", "inputs", "tokens"), [(3100, 40, 265), (50, 2880, 131), (13, 20000, 25)]
)
def test_linear_takes_more_than_one_task_holds(outputs, inputs, tokens, dtypes):
    check_linear(linear_spec(outputs, inputs, *dtypes), tokens)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(torch.float32, half) for half in HALVES] + [(dtype, None) for dtype in DTYPES],
)
def test_linear_sums_in_float32_at_every_dtype(dtype, weight_dtype, bias):
    for tokens in (1, 7, 18, 50):
        check_linear(linear_spec(37, 1100, weight_dtype, dtype, bias), tokens)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 32), (262, 200), (3072, 576)])
def test_linear_fuses_the_gate_and_the_residual(dtype, outputs, inputs):
    spec = replace(linear_spec(outputs, inputs, None, dtype), activation="swiglu", residual=True)
    assert linear_numba.KERNEL.implemented_spec(spec) == spec
    for tokens in (1, 6, 19, 51):
        check_kernel(LINEAR, spec, tokens)


@pytest.mark.parametrize("dtype", HALVES)
def test_results_are_rounded_as_pytorch_rounds_them(dtype):
    check_every_rounding(dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_weight_widens_exactly(dtype):
    check_every_weight(dtype)


def test_every_code_and_scale_widens_exactly():
    check_every_code_and_scale()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("hidden", "inner", "tokens"),
    [(32, 32, 1), (96, 1056, 6), (2080, 64, 131), (64, 32, 1025), (32, 224, 500)],
)
def test_experts_take_awkward_sizes(hidden, inner, tokens, dtype):
    spec = MoeSpec(dtype=dtype, experts=3, top_k=2, hidden=hidden, inner=inner)
    check_experts(spec, MXFP4_MOE.sample(spec, tokens, CPU.torch))


def test_a_nan_spoils_its_own_token_and_no_other():
    spec = MoeSpec(dtype=torch.float32, experts=4, top_k=2, hidden=96, inner=64)
    x, logits, *projections = MXFP4_MOE.sample(spec, 23, CPU.torch)
    x[3, 40] = logits[7] = logits[22, 1] = torch.nan
    check_experts(spec, (x, logits, *projections))
    actual = moe_numba.KERNEL.bind(spec, CPU)(x, logits, *projections)
    assert actual.isnan().any(1).nonzero().flatten().tolist() == [3, 7, 22]


def test_tensors_that_would_be_misread_are_refused():
    spec = linear_spec(8, 32, bias=False)
    linear = linear_numba.KERNEL.bind(spec, CPU)
    x, weight, _, _ = LINEAR.sample(spec, 4, CPU.torch)
    with pytest.raises(ValueError, match="x must be contiguous"):
        linear(x[::2], weight)
    with pytest.raises(ValueError, match="weight must be on the CPU"):
        linear(x, weight.to("meta"))
    spec = MoeSpec(dtype=torch.float32, experts=2, top_k=1, hidden=32, inner=32)
    x, logits, gate_up, down = MXFP4_MOE.sample(spec, 1, CPU.torch)
    with pytest.raises(ValueError, match=r"down\.blocks must be"):
        moe_numba.KERNEL.bind(spec, CPU)(
            x, logits, gate_up, Projection(*(tensor[:1] for tensor in down))
        )


@pytest.mark.parametrize("openmp", [True, False])
def test_the_result_does_not_depend_on_the_threads(set_threads, monkeypatch, openmp):
    spec = MoeSpec(dtype=torch.float32, experts=4, top_k=2, hidden=160, inner=96)
    moe = moe_numba.KERNEL.bind(spec, CPU)
    arguments = MXFP4_MOE.sample(spec, 19, CPU.torch)
    expected = moe(*arguments)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    for count in (1, 2, 7):
        set_threads(count)
        assert torch.equal(moe(*arguments), expected)


def test_ctrl_c_waits_for_the_threads_that_are_still_writing(monkeypatch):
    interrupts = iter([True, True])
    release = threading.Event()
    finished = []
    wait = threads.wait

    def interrupted(running):
        if next(interrupts, False):
            raise KeyboardInterrupt
        release.set()
        wait(running)

    monkeypatch.setattr(threads, "wait", interrupted)
    with pytest.raises(KeyboardInterrupt):
        threads._run_on_pool(lambda argument: finished.append(release.wait(10)), None, 2)
    assert finished == [True, True]


def test_ctrl_c_while_scratch_memory_grows_leaves_its_address_right(monkeypatch):
    scratch = program._Scratch()
    scratch.reserve(64)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program, "ceil_div", Mock(side_effect=KeyboardInterrupt))
        scratch.reserve(1 << 20)
    assert 0 <= scratch.reserve(1 << 20) - scratch.held[0].ctypes.data < 64


def test_a_thread_that_never_comes_is_not_waited_for(set_threads, monkeypatch):
    set_threads(4)
    monkeypatch.setattr(
        program,
        "run_on_threads",
        lambda worker, memory, _: threads.run_on_threads(worker, memory, 1),
    )
    check_linear(linear_spec(1000, 64), 3)


def test_a_thread_is_left_out_only_while_much_time_is_lost(set_threads, monkeypatch):
    set_threads(3)
    clock = Mock(return_value=0.0)
    monkeypatch.setattr(time, "monotonic", clock)
    team = threads.Team()

    def after(calls, interval, lost):
        for _ in range(calls):
            clock.return_value += interval
            team.waited(lost)
        return team.size()

    assert after(100, interval=0.01, lost=0.001) == 3
    assert after(1, interval=5, lost=5) == 3  # such as a process that was stopped
    assert after(5, interval=0.005, lost=0.004) == 2
    assert after(100, interval=0.005, lost=0.004) == 1
    assert [after(60, interval=0.01, lost=0) for _ in range(3)] == [2, 3, 3]


def test_two_threads_can_call_at_once(set_threads):
    set_threads(2)
    spec = linear_spec(300, 1056)
    linear = linear_numba.KERNEL.bind(spec, CPU)

    def repeat(arguments, expected):
        return all(torch.equal(linear(*arguments), expected) for _ in range(50))

    samples = [LINEAR.sample(spec, tokens, CPU.torch) for tokens in (9, 40)]
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(repeat, samples, [linear(*arguments) for arguments in samples]))


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2"
)
def test_linear_takes_every_remainder_of_a_strip():
    avx2 = dict(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")
    done = run_python("-c", "from tests.ops.test_numba import check_strips; check_strips()", **avx2)
    assert done.returncode == 0, done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_other_instruction_sets_give_the_same_results(name, features):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    code = f"from tests.ops.test_numba import *; check_instruction_set({bool(features)})"
    done = run_python("-c", code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert done.returncode == 0, done.stderr


START = """
import sys, torch
from turnout.ops.norm.numba import KERNEL
from turnout.ops.norm.op import NORM, NormSpec

spec = NormSpec(dtype=torch.float32, size=97, eps=1e-5, centered=True)
x, weight, bias, _ = NORM.sample(spec, 5, torch.device("cpu"))
actual = KERNEL.build(spec, None)(x, weight, bias)
assert torch.allclose(actual, torch.layer_norm(x, [97], weight, bias), rtol=0, atol=1e-5)
print("numba" in sys.modules)
"""


def start(cache, **variables):
    """Returns whether a fresh process had to import Numba to compute a norm, and what it logged."""
    done = run_python("-c", START, TURNOUT_CACHE_DIR=str(cache), **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip() == "True", done.stderr


def test_a_second_start_compiles_nothing_and_a_damaged_entry_is_replaced(tmp_path):
    assert start(tmp_path) == (True, "")
    (flipped,) = (tmp_path / "numba").glob("norm-*")
    (emptied,) = (tmp_path / "numba").glob("cpu-*")
    damaged = bytearray(flipped.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    flipped.write_bytes(damaged)
    emptied.write_bytes(b"")
    assert start(tmp_path) == (True, "")
    assert flipped.read_bytes() != damaged
    assert emptied.read_bytes()

    assert start(tmp_path) == (False, "")
    assert start(tmp_path, NUMBA_CPU_NAME="generic") == (True, "")


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / "numba").touch()  # a file in the folder's place stops even root
    compiled, log = start(tmp_path)
    assert compiled
    assert log.count(f"cannot write to {tmp_path} ") == 1


@pytest.mark.parametrize("weight_dtype", HALVES)
@pytest.mark.parametrize(("outputs", "inputs"), [(3, 96), (30, 100), (131, 96), (2, 1001)])
def test_torch_widens_a_weight_piece_by_piece(monkeypatch, outputs, inputs, weight_dtype):
    monkeypatch.setattr(linear_torch, "_WIDENED_VALUES", 1000)
    for tokens, bias in [(0, True), (1, False), (5, True)]:
        check_linear(
            linear_spec(outputs, inputs, weight_dtype, bias=bias), tokens, linear_torch, DEVICE
        )


def test_torch_never_holds_a_large_weight_in_float32():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                sizes.append(result.nbytes)
            return result

    spec = linear_spec(201088, 2880)
    arguments = LINEAR.sample(spec, 2, torch.device("meta"))
    with Watch():
        linear_torch.KERNEL.bind(spec, CPU)(*arguments)
    assert 0 < max(sizes) < 32 << 20


@pytest.mark.gpu
def test_torch_widens_inside_a_graph(monkeypatch):
    monkeypatch.setattr(linear_torch, "_WIDENED_VALUES", 1000)
    spec = linear_spec(131, 96)
    results = []
    linear = linear_torch.KERNEL.bind(spec, DEVICE)
    arguments = LINEAR.sample(spec, 3, DEVICE.torch)
    graph = DEVICE.capture(lambda: results.append(linear(*arguments)))
    arguments[0].normal_()
    graph.replay()
    torch.testing.assert_close(results[-1], LINEAR.reference(spec, DEVICE)(*arguments))
