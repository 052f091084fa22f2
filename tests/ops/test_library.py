"""The layers that `turnout.ops` offers to any PyTorch program, against plain PyTorch."""

import copy
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cases import exhaustive
from tests.support.plugins import install
from tests.support.trials import run_tasks_in_process, stand_in_children
from turnout.ops import Linear, Mxfp4Moe, Rope
from turnout.ops.library import linear, mxfp4_moe, planning, rope

HEADS = 6
KV_HEADS = 2
HEAD_DIM = 32
HIDDEN = 128
INNER = 64
EXPERTS = 5
TOP_K = 2
WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM
MROPE = dict(rope_theta=5e6, mrope_section=[6, 5, 5], mrope_interleaved=True)
QUICK_CPP_BUILD = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    forget_plans()
    yield
    torch.compiler.reset()


def forget_plans():
    for cached in (
        planning.candidates_for,
        planning._make_plan,
        linear._bind,
        rope._bind,
        mxfp4_moe._bind,
    ):
        cached.cache_clear()


def assert_close(actual, expected):
    """Compares with a result in float32 or wider. A 16-bit kernel may round a few times."""
    tolerance = 1e-4 if actual.dtype == torch.float32 else 4 * torch.finfo(actual.dtype).eps
    expected = expected.float().cpu()
    atol = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=atol)


def winners(plan):
    return [choice["provider"] for choice in plan["ops"]]


def reasons(plan):
    return {entry["provider"]: entry["reason"] for entry in plan["ops"][0]["rejected"]}


def plain_rope(
    heads, positions, theta=1e4, axes=None, factor=1, rotary_dim=HEAD_DIM, adjacent=False, norm=None
):
    """Rotates heads as complex numbers. `axes` gives each pair's row of the positions."""
    heads = heads.double().cpu()
    positions = positions.double().cpu()
    if norm is not None:
        heads = heads / (heads.square().mean(-1, keepdim=True) + 1e-6).sqrt() * norm.double().cpu()
    pair_positions = positions[..., None] if axes is None else positions[axes].movedim(0, -1)
    wavelengths = factor * theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
    angles = (pair_positions / wavelengths)[..., None, :]
    rotations = torch.polar(torch.ones_like(angles), angles)

    rotary = heads[..., :rotary_dim]
    if adjacent:
        pairs = torch.complex(rotary[..., 0::2], rotary[..., 1::2]) * rotations
        rotated = torch.view_as_real(pairs).flatten(-2)
    else:
        pairs = torch.complex(*rotary.chunk(2, -1)) * rotations
        rotated = torch.cat([pairs.real, pairs.imag], -1)
    return torch.cat([rotated, heads[..., rotary_dim:]], -1)


def plain_projection(x, equation, blocks, scales, bias):
    """Dequantizes one MXFP4 projection of all the experts, and applies it with `einsum`."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long().cpu()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - 2 * (codes >> 3))
    weight = values * 2.0 ** (scales[..., None].cpu().float() - 127)
    return torch.einsum(equation, x, weight.flatten(-2)) + bias.float().cpu()


def plain_experts(x, logits, gate_up, down):
    """Runs every expert on every token, and sums the outputs of the chosen ones."""
    interleaved = plain_projection(x.float().cpu(), "...h,eoh->...eo", *gate_up)
    gate = interleaved[..., 0::2].clamp(max=7)
    up = interleaved[..., 1::2].clamp(-7, 7)
    activated = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    outputs = plain_projection(activated, "...ei,ehi->...eh", *down)
    top_logits, chosen = logits.float().cpu().topk(TOP_K)
    weights = torch.zeros(logits.shape).scatter(-1, chosen, top_logits.softmax(-1))
    return (weights[..., None] * outputs).sum(-2)


def checkpoint(device, dtype=torch.float32):
    def projection(outputs, inputs):
        blocks = torch.randint(
            256, (EXPERTS, outputs, inputs // 32, 16), dtype=torch.uint8, device=device
        )
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8, device=device)
        return blocks, scales, torch.randn(EXPERTS, outputs, device=device).to(dtype)

    return projection(2 * INNER, HIDDEN), projection(HIDDEN, INNER)


def split(qkv):
    return qkv.unflatten(-1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=-2)


class Block(torch.nn.Module):
    """All three layers, as a model would use them."""

    def __init__(self, device, dtype=torch.float32, trial=False):
        super().__init__()

        def normal(*shape):
            return torch.randn(shape, device=device).to(dtype)

        self.stored = checkpoint(device, dtype)
        self.qkv = Linear(normal(WIDTH, HIDDEN) / math.sqrt(HIDDEN), normal(WIDTH), trial=trial)
        self.rope = Rope(
            HEAD_DIM, MROPE, q_norm=normal(HEAD_DIM), k_norm=normal(HEAD_DIM), trial=trial
        )
        self.experts = Mxfp4Moe(*self.stored, top_k=TOP_K, trial=trial)

    def forward(self, x, positions, logits):
        qkv = self.qkv(x)
        q, k, _ = split(qkv)
        self.rope(q, k, positions)
        return qkv, self.experts(x, logits)

    def inputs(self, *tokens):
        like = dict(dtype=self.qkv.weight.dtype, device=self.qkv.weight.device)
        logits = torch.rand(*tokens, EXPERTS).argsort(-1) / 2  # with no ties, in any dtype
        positions = torch.randint(100, (3, *tokens), device=like["device"])
        return torch.randn(*tokens, HIDDEN).to(**like), positions, logits.to(**like)

    def check(self, actual, x, positions, logits):
        operands = [tensor.float().cpu() for tensor in (x, self.qkv.weight, self.qkv.bias)]
        q, k, v = split(functional.linear(*operands))
        axes = [0, 1, 2] * 5 + [0]
        q = plain_rope(q, positions, 5e6, axes, norm=self.rope.q_norm)
        k = plain_rope(k, positions, 5e6, axes, norm=self.rope.k_norm)
        assert_close(actual[0], torch.cat([q, k, v], -2).flatten(-2))
        assert_close(actual[1], plain_experts(x, logits, *self.stored))


def block_on(device, **options):
    return Block(device, torch.float32 if device == "cpu" else torch.bfloat16, **options)


@on_each_device
def test_any_leading_dimensions_and_more_tokens_than_are_tried(device):
    block = block_on(device)
    for tokens in [(), (1,), (7,), (2, 3, 5), (1030 if device == "cpu" else 8200,)]:
        inputs = block.inputs(*tokens)
        block.check(block(*inputs), *inputs)
    assert [out.shape for out in block(*block.inputs(2, 0))] == [(2, 0, WIDTH), (2, 0, HIDDEN)]


@on_each_device
@pytest.mark.parametrize(
    ("parameters", "plain"),
    [
        (None, {}),
        (
            dict(rope_type="linear", factor=4, partial_rotary_factor=0.5),
            dict(factor=4, rotary_dim=16, adjacent=True),
        ),
        (dict(mrope_section=[4, 6, 6]), dict(axes=[0] * 4 + [1] * 6 + [2] * 6)),
        (MROPE, dict(theta=5e6)),  # text alone, with one row of positions
    ],
    ids=["plain", "scaled", "chunked", "text"],
)
def test_rope_changes_q_and_k_where_they_lie(device, parameters, plain):
    layer = Rope(HEAD_DIM, parameters, adjacent=plain.get("adjacent", False), trial=False)
    transposed_shape = (3, 5, 3) if "axes" in plain else (5, 3)
    positions = torch.randint(100, transposed_shape, device=device).transpose(-1, -2)

    def heads_first(buffer):
        heads = buffer[1:].view(3, -1, 5, HEAD_DIM).transpose(1, 2)
        return heads.split([HEADS, KV_HEADS, KV_HEADS], 2)

    memory_layouts = [
        lambda buffer: split(buffer[:-1].view(3, 5, WIDTH)),
        lambda buffer: split(buffer[1:].view(3, 5, WIDTH)),  # misaligned
        heads_first,
        lambda buffer: split(buffer[1:].view(WIDTH, 3, 5).movedim(0, -1)),
    ]
    for make_views in memory_layouts:
        q, k, v = make_views(torch.randn(15 * WIDTH + 1, device=device))
        expected_q = plain_rope(q, positions, **plain)
        expected_k = plain_rope(k, positions, **plain)
        expected_v = v.clone()
        returned_q, returned_k = layer(q, k, positions)
        assert returned_q is q
        assert returned_k is k
        assert_close(q, expected_q)
        assert_close(k, expected_k)
        assert_close(v, expected_v)


def test_rope_takes_a_transformers_config_with_yarn():
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import (
        GptOssRotaryEmbedding,
        apply_rotary_pos_emb,
    )

    config = GptOssConfig(head_dim=HEAD_DIM)
    positions = torch.randint(100, (2, 5))
    q = torch.randn(2, HEADS, 5, HEAD_DIM)
    k = torch.randn(2, KV_HEADS, 5, HEAD_DIM)
    expected = apply_rotary_pos_emb(q, k, *GptOssRotaryEmbedding(config)(q, positions))
    layer = Rope(HEAD_DIM, config.rope_parameters, trial=False)
    layer(q.transpose(1, 2), k.transpose(1, 2), positions)
    assert_close(q, expected[0])
    assert_close(k, expected[1])


@on_each_device
@pytest.mark.parametrize(("activation", "form"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_linear_on_strided_and_misaligned_tensors_under_autocast(device, activation, form):
    weight = torch.randn(96, 131, device=device).T / 10
    bias = torch.randn(132, device=device)[1:]
    layer = Linear(weight, bias, activation=activation, trial=False)
    for x in (
        torch.randn(96, 7, 2, device=device).permute(2, 1, 0),
        torch.randn(97, device=device)[1:],
    ):
        residual = torch.randn(131, device=device).expand(*x.shape[:-1], 131)
        expected = (
            functional.gelu(x.double() @ weight.double().T + bias, approximate=form) + residual
        )
        with torch.autocast(device):
            actual = layer(x, residual)
        assert actual.dtype == torch.float32
        assert_close(actual, expected)


def test_linear_shares_16_bit_parameters_and_takes_float32_inputs():
    plain = torch.nn.Linear(96, 5, dtype=torch.bfloat16)
    x = torch.randn(3, 96)
    layer = Linear(plain.weight, plain.bias, kernels="torch", trial=False)
    assert layer.weight is plain.weight
    assert layer.state_dict().keys() == plain.state_dict().keys()
    with torch.no_grad():
        assert_close(layer(x), x @ plain.weight.float().T + plain.bias)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "turnout":
            self.calls[operator] = arguments
        return operator(*arguments, **keywords or {})


@on_each_device
def test_opcheck(device):
    block = block_on(device)
    with Recorder() as recorder:
        block(*block.inputs(2, 3))
    assert sorted(map(str, recorder.calls)) == [
        f"turnout.{name}.default" for name in ("linear", "mxfp4_moe", "rope")
    ]
    for operator, arguments in recorder.calls.items():
        copies = [value.clone() if torch.is_tensor(value) else value for value in arguments]
        assert set(torch.library.opcheck(operator, copies).values()) == {"SUCCESS"}


@on_each_device
@pytest.mark.parametrize(
    ("backend", "mode"),
    [("aot_eager", torch.inference_mode), exhaustive("inductor", torch.no_grad)],
)
@torch._inductor.config.patch(QUICK_CPP_BUILD)
def test_one_full_graph_serves_every_token_count(monkeypatch, tmp_path, device, backend, mode):
    """The graph's first call is the layers' first too. In `buffer`, k has a symbolic offset."""
    # Inductor's shared cache may hold vectorised C++, which QUICK_CPP_BUILD cannot compile.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    block = block_on(device)
    counter = CompileCounterWithBackend(backend)

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def compiled(buffer, x, positions, logits):
        block.rope(*split(buffer)[:2], positions)
        return block(x, positions, logits)

    for tokens in (7, 2, 70):
        with mode():
            inputs = block.inputs(tokens)
            buffer = functional.linear(inputs[0], block.qkv.weight, block.qkv.bias)
            actual = compiled(buffer, *inputs)
            block.check(actual, *inputs)
            block.check((buffer, actual[1]), *inputs)
    assert counter.frame_count == 1


@on_each_device
@pytest.mark.parametrize("views_are_inputs", [False, True])
def test_compiled_rope_changes_the_callers_buffer(device, views_are_inputs):
    layer = Rope(HEAD_DIM, trial=False)

    def split_and_rotate(qkv, positions):
        q, k, _ = split(qkv)
        return layer(q, k, positions)

    function = layer if views_are_inputs else split_and_rotate
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for tokens in (7, 4, 9):
        qkv = torch.randn(tokens, WIDTH, device=device)
        positions = torch.arange(tokens, device=device)
        q, k, v = split(qkv)
        heads = [plain_rope(q, positions), plain_rope(k, positions), v.cpu()]
        expected = torch.cat(heads, 1).flatten(1)
        actual = compiled(q, k, positions) if views_are_inputs else compiled(qkv, positions)
        assert_close(qkv, expected)
        assert_close(actual[1], split(expected)[1])


def test_shapes_are_found_on_meta_and_fake_tensors_with_no_plan():
    block = Block("meta")
    assert [out.shape for out in block(*block.inputs(2, 3))] == [(2, 3, WIDTH), (2, 3, HIDDEN)]
    with FakeTensorMode():
        block = Block("cpu")
        assert [out.shape for out in block(*block.inputs(4))] == [(4, WIDTH), (4, HIDDEN)]
    assert planning.candidates_for.cache_info().currsize == 0


def test_layers_are_copied_pickled_and_exported():
    block = Block("cpu")
    exported = torch.export.export(block, block.inputs(3)).module()
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block)), exported):
        inputs = block.inputs(3)
        block.check(twin(*inputs), *inputs)


def test_threads_share_one_plan_and_later_calls_look_for_none(monkeypatch):
    block = Block("cpu")
    batches = [block.inputs(tokens) for tokens in range(1, 9)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda inputs: block(*inputs), batches))
    for result, inputs in zip(results, batches, strict=True):
        block.check(result, *inputs)
    assert planning._make_plan.cache_info().misses == 3
    monkeypatch.setattr(planning, "_PLANNING_LOCK", None)
    inputs = block.inputs(100)
    block.check(block(*inputs), *inputs)


PLUGIN = """
    from tests.support.planted import unfused_handles
    from turnout.dispatch import ANY, Kernel, Layout
    from turnout.ops import LINEAR, MXFP4_MOE, ROPE

    def kernel(op, provider, wrap, **declaration):
        return Kernel(
            op=op,
            provider=provider,
            build=lambda spec, device: wrap(op.reference(spec, device)),
            handles=unfused_handles(op),
            platforms=ANY,
            priority=99,
            **declaration,
        )

    def invert_in_place(spec, *projections):
        for projection in projections:
            projection.blocks.bitwise_not_()
        return projections

    def from_inverted(plain):
        def run(x, logits, *projections):
            restored = [weights._replace(blocks=~weights.blocks) for weights in projections]
            return plain(x, logits, *restored)
        return run

    def up_to_1024(plain):
        def run(first, *rest):
            assert len(first) <= 1024
            return plain(first, *rest)
        return run

    def objection(projection):
        return "it has a tiny scale" if projection.scales.min() < 100 else None

    layout = Layout(name="inverted", arrange=invert_in_place, objection=objection)
    PLUGIN = [
        kernel(LINEAR, "wrong", lambda plain: lambda *arguments: plain(*arguments) * 1.05),
        kernel(LINEAR, "limited", up_to_1024, opt_in=True),
        kernel(ROPE, "limited", up_to_1024, opt_in=True),
        kernel(MXFP4_MOE, "inverted", from_inverted, layout=layout),
    ]
"""


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    install(monkeypatch, tmp_path, PLUGIN)


def test_the_trial_sets_a_wrong_plugin_aside_once_and_a_compiled_graph_holds_no_choice(
    monkeypatch, tmp_path, caplog
):
    weight = torch.randn(5, 8)
    x = torch.randn(3, 8)
    untried = torch.compile(
        Linear(weight, kernels="-numba", trial=False), backend="aot_eager", fullgraph=True
    )
    assert_close(untried(x), x @ weight.T)
    install(monkeypatch, tmp_path, PLUGIN)
    forget_plans()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(untried(x), x @ weight.T * 1.05)

    run_tasks_in_process(monkeypatch)
    layer = Linear(weight, kernels="-numba")
    assert_close(layer(x), x @ weight.T)
    plan = layer.explain(x)
    assert plan["tried"]
    assert "returns wrong numbers" in reasons(plan)["wrong"]
    assert "linear.wrong failed its trial" in caplog.text
    forget_plans()
    tasks = stand_in_children(monkeypatch, losses=[])
    assert layer.explain(x) == plan
    assert not tasks


def test_no_kernel_gets_more_tokens_than_it_is_tried_with(plugin, monkeypatch):
    monkeypatch.setenv("TURNOUT_KERNELS", "limited")
    block = Block("cpu")
    inputs = block.inputs(2, 1025)
    block.check(block(*inputs), *inputs)
    layer = Linear(block.qkv.weight, trial=False)
    residual = torch.randn(2, 1025, WIDTH)
    assert winners(layer.explain(inputs[0], residual)) == ["limited"]
    assert_close(layer(inputs[0], residual), inputs[0] @ layer.weight.T + residual)


def test_the_argument_overrules_the_variable_and_kernels_go_by_range(monkeypatch):
    monkeypatch.setenv("TURNOUT_KERNELS", "reference")
    weight = torch.randn(5, 8)
    x = torch.randn(3, 8)
    assert winners(Linear(weight, trial=False).explain(x)) == ["reference"]
    plan = Linear(weight, kernels="", trial=False).explain(x)
    assert [(entry["provider"], entry["max_tokens"]) for entry in plan["ops"]] == [
        ("numba", 64),
        ("torch", None),
    ]


def test_experts_keep_a_copy_in_the_winners_layout_unless_it_objects(plugin, caplog):
    stored = checkpoint("cpu")
    x = torch.randn(3, HIDDEN)
    logits = torch.randn(3, EXPERTS)
    before = copy.deepcopy(stored)
    layer = Mxfp4Moe(*stored, top_k=TOP_K, trial=False)
    torch.testing.assert_close(stored, before)
    assert winners(layer.explain(x, logits)) == ["inverted"]
    assert_close(layer.cpu().float()(x, logits), plain_experts(x, logits, *stored))
    with pytest.raises(
        ValueError,
        match=r"in the inverted layout, for torch\.float32 on cpu, and cannot be converted",
    ):
        layer.bfloat16()

    stored[1][1][0, 0, 0] = 99
    other = Mxfp4Moe(*stored, top_k=TOP_K, trial=False)
    assert (
        reasons(other.explain(x, logits))["inverted"]
        == "cannot represent down: it has a tiny scale"
    )
    assert "the experts get a slower kernel" in caplog.text
    assert_close(other(x, logits), plain_experts(x, logits, *stored))
    assert_close(layer(x, logits), plain_experts(x, logits, *before))
    with pytest.raises(ValueError, match=r"mxfp4_moe=inverted is not possible.*tiny scale"):
        Mxfp4Moe(*stored, top_k=TOP_K, kernels="inverted", trial=False)


def test_experts_are_never_read_in_another_layout_than_they_are_in(monkeypatch, tmp_path):
    stored = checkpoint("cpu", torch.bfloat16)
    x = torch.randn(3, HIDDEN)
    logits = torch.randn(3, EXPERTS)
    early, converted = (Mxfp4Moe(*stored, top_k=TOP_K, trial=False) for _ in range(2))
    with monkeypatch.context() as patch:
        install(patch, tmp_path, PLUGIN)
        forget_plans()
        assert (
            "the checkpoint's layout"
            in reasons(early.explain(x.bfloat16(), logits.bfloat16()))["inverted"]
        )
        assert winners(converted.float().explain(x, logits)) == ["inverted"]
        assert_close(converted(x, logits), plain_experts(x, logits, *stored))
    forget_plans()
    with pytest.raises(
        ValueError, match="in the inverted layout, which no kernel that may run on cpu reads"
    ):
        converted(x, logits)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_refused(compiled):
    block = Block("cpu")
    x, positions, logits = block.inputs(3)
    q, k, _ = split(torch.randn(3, WIDTH, requires_grad=True) * 2)
    trained = Linear(torch.nn.Linear(HIDDEN, 3).weight)
    cases = [
        (block.rope, q, k, positions),
        (block.experts, x, logits.requires_grad_()),
        (trained, x),
    ]
    for layer, *inputs in cases:
        with pytest.raises(RuntimeError, match="is for inference and has no gradients"):
            (torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer)(*inputs)


def test_bad_settings_and_tensors_are_refused_by_name():
    block = Block("cpu")
    gate_up, down = checkpoint("cpu")
    ones = torch.ones
    x, positions, logits = block.inputs(4)
    q, k, _ = split(ones(4, WIDTH))
    cases = [
        (lambda: Linear(ones(3)), r"weight must have shape \[outputs, inputs\], not \[3\]"),
        (lambda: Linear(ones(3, 0)), "weight must have outputs and inputs"),
        (
            lambda: Linear(ones(3, 2).double()),
            "weight must be torch.bfloat16, .* not torch.float64",
        ),
        (lambda: Linear(ones(3, 2), ones(2)), r"bias must have shape \[3\]"),
        (lambda: Linear(ones(3, 2), activation="relu"), "activation 'relu' is not supported"),
        (lambda: Linear(ones(3, 2), kernels="linear=nobody"), "'nobody' is not a known provider"),
        (lambda: Linear(ones(3, 2), kernels="aiter")(ones(2)), "linear=aiter is not possible"),
        (lambda: block.qkv(x[:, 1:]), r"x must have shape \[\.\.\., 128\], not \[4, 127\]"),
        (lambda: block.qkv(x.half()), "x must be torch.float32, not torch.float16"),
        (lambda: block.qkv(x.to("meta")), "x must be on cpu with the other tensors, not on meta"),
        (lambda: block.qkv(x, ones(WIDTH)), rf"residual must have shape \[4, {WIDTH}\]"),
        (
            lambda: Rope(32, dict(theta=1e6)),
            "theta is not a setting of Turnout; did you mean rope_theta",
        ),
        (lambda: Rope(32, dict(mrope_section=[4, 4, 4])), "add up to 16"),
        (lambda: Rope(32, q_norm=ones(32)), "k_norm must be a tensor, not NoneType"),
        (lambda: Rope(32)(q, k, positions), r"positions must have shape \[4\], not \[3, 4\]"),
        (lambda: block.rope(q, k, positions[:2]), r"positions must have shape \[3, 4\]"),
        (
            lambda: block.rope(q, k, positions.float()),
            "positions must be torch.int32 or torch.int64",
        ),
        (
            lambda: block.rope(q.flatten(1), k, positions),
            r"q must have shape \[\.\.\., heads, 32\]",
        ),
        (lambda: block.rope(q, k[:3], positions), r"k must have shape \[4, kv_heads, 32\]"),
        (lambda: block.rope(q, k[:, :0], positions), "at least one head"),
        (lambda: block.rope(q, q, positions), "must not overlap"),
        (
            lambda: block.rope(q, k[:1].expand_as(k), positions),
            "k is changed in place, so it cannot be an expanded",
        ),
        (lambda: block.rope(q.half(), k.half(), positions), "q_norm must be torch.float16"),
        (lambda: Mxfp4Moe(gate_up[:2], down, top_k=2), "gate_up must be three tensors"),
        (
            lambda: Mxfp4Moe(gate_up, gate_up, top_k=2),
            r"gate_up's blocks must have shape \[5, 256, 4, 16\]",
        ),
        (lambda: Mxfp4Moe(gate_up, down, top_k=6), "top_k must be an integer from 1 to 5"),
        (
            lambda: Mxfp4Moe(gate_up, (down[0], down[1] | 255, down[2]), top_k=2),
            "down's scales hold the byte 255",
        ),
        (lambda: Mxfp4Moe(gate_up, down, top_k=2).double(), "cannot be torch.float64"),
        (lambda: block.experts(x, logits[:3]), r"router_logits must have shape \[4, 5\]"),
        (lambda: block.experts(x, logits.bfloat16()), "router_logits must be torch.float32"),
        (lambda: block.qkv(x.numpy()), "x must be a tensor, not ndarray"),
        (lambda: block.qkv(x, 1.0), "residual must be a tensor, not float"),
        (lambda: block.rope(q, k, [0, 1]), "positions must be a tensor, not list"),
        (lambda: block.experts(x, None), "router_logits must be a tensor, not NoneType"),
        (lambda: Rope(64, dict(factor=4)), "factor has no effect without a rope_type"),
        (
            lambda: Rope(64, dict(rope_type="yarn", factor=4)),
            "yarn needs original_max_position_embeddings",
        ),
        (
            lambda: Rope(64, dict(type="yarn", rope_theta=1, original_max_position_embeddings=8)),
            "other than 1",
        ),
    ]
    for call, message in cases:
        with pytest.raises(ValueError, match=message):
            call()


def test_importing_it_loads_no_compiler():
    compilers = {"triton", "numba", "torch._dynamo"}
    code = f"import sys, turnout.ops; print(*{compilers!r} & sys.modules.keys())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "\n"


@pytest.mark.gpu
def test_a_gpus_kernels_win_the_trial_wherever_the_layers_were_made():
    block = Block("cpu", torch.bfloat16, trial=True).cuda()
    for tokens in (1, 40, 700):
        inputs = x, positions, logits = block.inputs(tokens)
        actual = block(*inputs)
        block.check(actual, *inputs)
    plans = [
        block.qkv.explain(x),
        block.rope.explain(*split(actual[0])[:2], positions),
        block.experts.explain(x, logits),
    ]
    assert all(plan["tried"] and "reference" not in winners(plan) for plan in plans)
    for plan in plans:
        for reason in reasons(plan).values():
            assert "failed" not in reason
            assert "does not read" not in reason


@pytest.mark.gpu
def test_a_graph_is_captured_after_a_first_call_and_not_before():
    block = block_on("cuda")
    graph = torch.cuda.CUDAGraph()
    inputs = block.inputs(5)
    with (
        pytest.raises(RuntimeError, match="call the layer once before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        block(inputs[0] + 1, *inputs[1:])
    block(*inputs)
    with torch.cuda.graph(graph):
        actual = block(*inputs)
    for in_decode_graph, new in zip(inputs, block.inputs(5), strict=True):
        in_decode_graph.copy_(new)
    graph.replay()
    block.check(actual, *inputs)

    plain = Mxfp4Moe(*block.stored, top_k=TOP_K, kernels="reference", trial=False)
    assert_close(plain(inputs[0], inputs[2]), actual[1])
    with (
        pytest.raises(RuntimeError, match="cannot run in a graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        plain(inputs[0] + 1, inputs[2])


@pytest.mark.gpu
def test_a_first_call_leaves_nothing_in_the_pool_of_torch_compiles_graphs():
    from torch._dynamo.utils import counters

    block = block_on("cuda")
    skipped = counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # warm up, record, replay
        inputs = block.inputs(5)
        with torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()
            block.check(compiled(*inputs), *inputs)
    assert counters["inductor"]["cudagraph_skips"] == skipped


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    for block in map(block_on, ("cuda:0", "cuda:1")):
        inputs = block.inputs(5)
        block.check(block(*inputs), *inputs)
        assert torch.cuda.current_device() == 0
