"""The patch's fused MLA functions, against the installed Megatron-Core's kernels and its unfused code."""

import functools
import importlib
import inspect
import io
import pkgutil
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from shared_specs import _backends
from tests.integrations.megatron import test_rotation
from tests.machine import DEVICE
from tests.runtime.torch_side import spy
from tests.runtime.torch_side.helpers import tensor
from torch_rope.integrations.megatron import _mla, patch

pytestmark = pytest.mark.megatron

FUSED = "megatron.core.fusions.fused_mla_yarn_rope_apply"
QUERY, KV = "fused_apply_mla_rope_for_q", "fused_apply_mla_rope_for_kv"
SMALL = SimpleNamespace(heads=2, nope=8, emb=16, v=4, cu=[0, 8, 8, 16], dtype=torch.float32)
DEEPSEEK = SimpleNamespace(heads=128, nope=128, emb=64, v=128, cu=[0, 64, 64, 200, 512], dtype=torch.bfloat16)
# None is sbhd. The others are packed, as the rank and size of a context-parallel group.
PACKINGS = {"sbhd": None, "thd": (0, 1), "thd cp 1 of 2": (1, 2), "thd cp 2 of 4": (2, 4)}
FUNCTIONS = {"q": QUERY, "kv": KV}

each_packing = pytest.mark.parametrize("packing", PACKINGS.values(), ids=PACKINGS)
each_function = pytest.mark.parametrize("name", FUNCTIONS.values(), ids=FUNCTIONS)
one_rank = test_rotation.one_rank


@pytest.fixture
def fused(monkeypatch):
    """With one block size, because tuning needs a GPU and takes long."""
    monkeypatch.setattr("megatron.core.config.ENABLE_EXPERIMENTAL", True)
    module = importlib.import_module(FUSED)
    for kernel in vars(module).values():
        if type(kernel).__name__ == "Autotuner":
            monkeypatch.setattr(kernel, "configs", kernel.configs[1:2])
    return module


@pytest.fixture
def kernels():
    """The names of those of ours that rotated."""
    with spy.launches() as found:
        yield lambda: spy.rotations(found)


def operands(name, sizes, packing):
    """The differentiable arguments, and the rest. The halves of a table differ, so that neither can be overlooked."""
    tokens = (sizes.cu[1] - 3, 2) if packing is None else (sizes.cu[-1] // packing[1],)
    tables = [tensor(sizes.cu[-1], 1, 1, sizes.emb, seed=seed).cos().to(sizes.dtype) for seed in (1, 2)]
    packed = () if packing is None else (torch.tensor(sizes.cu, dtype=torch.int32, device=DEVICE), *packing)
    if "kv" not in name:
        q = tensor(*tokens, sizes.heads, sizes.nope + sizes.emb, dtype=sizes.dtype)
        return [q], [*tables, sizes.nope, sizes.emb, *packed]
    kv = tensor(*tokens, sizes.heads, sizes.nope + sizes.v, dtype=sizes.dtype)
    k_rope = tensor(*tokens, 1, 16 + sizes.emb, dtype=sizes.dtype, seed=3)[..., 16:]
    return [kv, k_rope], [*tables, sizes.emb, sizes.nope, sizes.v, *packed]


def outcome(function, xs, rest, **options):
    """The results, the first argument as the call left it, and the gradients."""
    leaves = [x.detach().requires_grad_() for x in xs]
    first = leaves[0].clone()
    outs = function(first, *leaves[1:], *rest, **options)
    outs = outs if isinstance(outs, tuple) else (outs,)
    grads = [tensor(*out.shape, dtype=out.dtype, seed=4 + at) for at, out in enumerate(outs)]
    return [*outs, first, *torch.autograd.grad(outs, leaves, grads)]


def variants(fused, packing, tokens):
    """Each function of the installed release, with each of its options."""
    for name in filter(vars(fused).get, _mla.NAMES):
        takes = inspect.signature(getattr(fused, name)).parameters
        choices = [{}, {"remove_interleaving": True}, {"inverse": True}]
        if packing is not None:
            rows = torch.arange(tokens // packing[1], device=DEVICE) * 5 % 7
            choices.append({"position_ids": rows, "inverse": True, "remove_interleaving": True})
        yield from ((name, options) for options in choices if options.keys() <= takes.keys())


def compare_with_megatrons_kernels(fused, kernels, sizes, packing, tolerance):
    cases = [
        (name, operands(name, sizes, packing), options) for name, options in variants(fused, packing, sizes.cu[-1])
    ]
    wanted = [outcome(getattr(fused, name), *arguments, **options) for name, arguments, options in cases]
    with patch(backend="triton"):
        for (name, arguments, options), results in zip(cases, wanted, strict=True):
            for ours, theirs in zip(outcome(getattr(fused, name), *arguments, **options), results, strict=True):
                assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
                assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max(), (name, options)
    assert kernels() == [
        each
        for name, *_ in cases
        for each in (["rope_split_kv", "rope_split_kv_backward"] if "kv" in name else ["rope_rotate"] * 2)
    ]


@pytest.mark.at_most(2)
@each_packing
def test_against_megatrons_kernels(fused, kernels, packing):
    compare_with_megatrons_kernels(fused, kernels, SMALL, packing, 1e-6)


@pytest.mark.gpu
@each_packing
def test_against_megatrons_kernels_at_deepseeks_shape(fused, kernels, packing):
    """Megatron rounds each product to bfloat16, which can add up to two units in the last place."""
    compare_with_megatrons_kernels(fused, kernels, DEEPSEEK, packing, 2**-6)


@pytest.mark.at_most(8)
@each_packing
@each_function
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_against_the_unfused_code(fused, packing, name, backend):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    xs, (_, _, *rest) = operands(name, SMALL, packing)
    angles, (rank, size) = tensor(12, 1, 1, 8).repeat(1, 1, 1, 2), packing or (0, 1)
    config = SimpleNamespace(apply_rope_fusion=False, rotary_interleaved=False, multi_latent_attention=True)
    options = {"mscale": 1.3, "cp_group": SimpleNamespace(size=lambda: size, rank=lambda: rank)}
    if "mla_rotary_interleaved" in inspect.signature(apply_rotary_pos_emb).parameters:
        options["mla_rotary_interleaved"] = True

    def unfused(x, k_rope=None):
        freqs, cu = (angles[: len(x)], None) if packing is None else (angles, rest[-3])
        plain, tail = x[..., : SMALL.nope], x[..., SMALL.nope :]
        rotated = apply_rotary_pos_emb(tail if k_rope is None else k_rope, freqs, config, cu, **options)
        joined = torch.cat([plain, rotated.expand(*x.shape[:-1], -1)], -1)
        return joined if k_rope is None else (joined, tail)

    wanted = outcome(unfused, xs, ())
    with patch(backend=backend):
        found = outcome(getattr(fused, name), xs, (1.3 * angles.cos(), 1.3 * angles.sin(), *rest))
    del found[len(xs)], wanted[len(xs)]
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_query_is_overwritten_where_autograd_would_refuse_but_its_gradient_never_is(fused, backend):
    (q,), (cos, sin, *widths) = operands(QUERY, SMALL, None)
    cos, sin = cos[::2].requires_grad_(), sin[::2]
    with patch(backend=backend):
        rotate = functools.partial(getattr(fused, QUERY), cos=cos, sin=sin, qk_head_dim=8, emb_dim=16)
        wanted = getattr(fused, QUERY)(q.clone(), cos.contiguous(), sin.contiguous(), *widths)
        leaf, grad = q.clone().requires_grad_(), torch.ones_like(q)
        for x in (leaf, (leaf * 1).chunk(1)[0]):
            version, out = x._version, rotate(x)
            assert (out.data_ptr(), x._version) == (x.data_ptr(), version)
            assert torch.equal(x, wanted)
            out.backward(grad)
        checkpointed = torch.utils.checkpoint.checkpoint(lambda x: rotate(x * 1), leaf, use_reentrant=False)
        assert torch.equal(2 * torch.autograd.grad(checkpointed, leaf, grad)[0], leaf.grad)
        with torch.inference_mode():
            assert torch.equal(rotate(q.clone()), wanted)
    assert (grad == 1).all()
    assert cos.grad is None


@pytest.mark.covering
@each_function
@pytest.mark.parametrize("packing", [None, (1, 2)], ids=["sbhd", "thd"])
def test_compiles_as_one_graph(fused, name, packing):
    torch.compiler.reset()
    with patch(backend="triton"):
        function, arguments = getattr(fused, name), operands(name, SMALL, packing)
        compiled = torch.compile(lambda *args: function(*args), fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(outcome(compiled, *arguments), outcome(function, *arguments))


@pytest.mark.exhaustive
def test_a_compiled_clone_of_the_overwritten_query_has_its_own_memory(fused):
    torch.compiler.reset()
    (q,), rest = operands(QUERY, SMALL, None)

    def step(q):
        getattr(fused, QUERY)(q[1:], *rest)
        return q.clone()

    def twice(function, q):
        return function(q), function(q), q

    with patch(backend="triton"):
        torch.testing.assert_close(twice(torch.compile(step, fullgraph=True), q.clone()), twice(step, q.clone()))


@pytest.mark.exhaustive
def test_a_saved_export_overwrites_its_query(fused):
    (q,), rest = operands(QUERY, SMALL, None)

    class Step(torch.nn.Module):
        def forward(self, q, cos, sin):
            return getattr(fused, QUERY)(q, cos, sin, *rest[2:])

    got, wanted = q.clone(), q.clone()
    with patch(backend="triton"):
        torch.export.save(torch.export.export(Step(), (q, *rest[:2])), file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue())).module()
        torch.testing.assert_close((program(got, *rest[:2]), got), (Step()(wanted, *rest[:2]), wanted))


@pytest.mark.exhaustive
def test_a_compiled_query_that_is_not_read_again_is_rotated_once(fused, kernels):
    torch.compiler.reset()
    (q,), rest = operands(QUERY, SMALL, None)
    with patch(backend="triton"):
        torch.compile(lambda q: getattr(fused, QUERY)(q * 2, *rest), fullgraph=True)(q.requires_grad_())
    assert len(kernels()) == 1


@pytest.mark.gpu
@each_function
def test_packed_calls_never_wait_for_the_device(fused, name):
    xs, rest = operands(name, SMALL, (1, 2))
    with patch(backend="triton"):
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                outs = getattr(fused, name)(xs[0].requires_grad_().clone(), *xs[1:], *rest)
                (grad,) = torch.autograd.grad(outs, xs[0], outs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert grad.isfinite().all()


def test_padding_stays_finite_and_a_short_table_is_refused(fused):
    (q,), (cos, sin, *rest) = operands(QUERY, SMALL, (0, 1))
    with patch(backend="triton"):
        assert getattr(fused, QUERY)(torch.cat([q, q]), cos[:6], sin[:6], *rest).isfinite().all()
        with pytest.raises(ValueError, match="cos has shape"):
            getattr(fused, QUERY)(q[:, None], cos[:6], sin[:6], *rest[:2])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rotary_interleaved": True}, "rotary_interleaved"),
        ({"k_dim": 4}, "do not add up"),
        ({"cos": torch.ones(16, 2, 1, 16)}, "cos or sin"),
        ({"k_pos_emb": torch.ones(5, 2, 1, 16).half()}, "differ in dtype"),
        ({"shift": 1}, "'shift'"),
    ],
)
def test_what_we_do_not_know_goes_to_the_original(monkeypatch, change, reason):
    def original(kv, k_pos_emb, cos, sin, emb_dim, k_dim, v_dim, rotary_interleaved=False, shift=0):
        return "theirs"

    monkeypatch.setattr(_backends, "_warned", set())
    xs, rest = operands(KV, SMALL, None)
    arguments = inspect.signature(original).bind(*xs, *rest).arguments
    with pytest.warns(RuntimeWarning, match=reason):
        assert _mla.ReroutedMla(KV, original, "triton")(**arguments | change) == "theirs"


def test_importers_before_and_after_are_rerouted_and_restored(fused, monkeypatch, kernels):
    from megatron.core.transformer import multi_latent_attention

    originals = {name: vars(fused)[name] for name in _mla.NAMES if name in vars(fused)}
    late = ModuleType("late")
    monkeypatch.setitem(sys.modules, "late", late)
    with patch(backend="triton") as handle:
        exec(f"from {FUSED} import {', '.join(originals)}", vars(late))
        assert all(vars(late)[name] is vars(fused)[name] is not original for name, original in originals.items())
        assert {f"{FUSED}.{name}" for name in originals} <= set(handle.patched)
        assert {f"{multi_latent_attention.__name__}.{name}" for name in (QUERY, KV)} <= set(handle.patched)
        kept = vars(multi_latent_attention)[QUERY]
    assert all(vars(late)[name] is vars(fused)[name] is original for name, original in originals.items())
    outcome(kept, *operands(QUERY, SMALL, None))
    assert kernels() == []


def test_someone_elses_change_is_kept_and_reported(fused, monkeypatch):
    monkeypatch.setattr(fused, KV, functools.partial(vars(fused)[KV]))
    with patch() as handle:
        assert "other code has replaced it" in handle.skipped[f"{FUSED}.{KV}"]
        names = {name.rpartition(".")[2] for name in handle.patched}
        assert "apply_rotary_pos_emb" in names
        assert QUERY in names
        assert KV not in names


def test_the_paths_that_bypass_the_patch_are_listed_if_they_exist():
    from megatron.core import __version__

    with patch() as handle:
        assert all(pkgutil.resolve_name(name) is not None for name in handle.skipped)
    names = {name.rpartition(".")[2] for name in handle.skipped}
    newer = {"use_fused_mla_q_uproj", "apply_fused_qk_rotary_emb"}
    assert "flash_decode" in names
    assert not __version__.startswith("0.21.") or (newer <= names and len(names) == 10)


class CausalAttention(torch.nn.Module):
    """Megatron has no attention for unequal key and value widths without Transformer Engine."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, q, k, v, *_, **__):
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
        scores = (q @ k.mT / 4).masked_fill(q.new_ones(q.shape[2], q.shape[2]).triu(1).bool(), -torch.inf)
        return (scores.softmax(-1) @ v).permute(2, 0, 1, 3).flatten(2)


def test_a_real_attention_layer_gives_the_unfused_results_and_gradients(one_rank, kernels, monkeypatch):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import MLATransformerConfig, build_module, multi_latent_attention
    from megatron.core.transformer.enums import AttnMaskType

    # Without Transformer Engine, 0.21 passes None to isinstance.
    monkeypatch.setattr(multi_latent_attention, "QuantizedTensor", (), raising=False)
    spec = get_gpt_layer_local_spec(multi_latent_attention=True).submodules.self_attention
    spec.submodules.core_attention, spec.params["attn_mask_type"] = CausalAttention, AttnMaskType.causal
    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 3, "q_lora_rank": 16, "kv_lora_rank": 16}
    widths = {"qk_head_dim": 8, "qk_pos_emb_head_dim": 16, "v_head_dim": 12}
    options = {"rope_type": "yarn", "init_method_std": 0.3, "use_cpu_initialization": True, "add_bias_linear": False}

    def step(fusion):
        torch.manual_seed(0)
        config = MLATransformerConfig(apply_rope_fusion=fusion, **sizes, **widths, **options)
        layer, x = build_module(spec, config=config, layer_number=1).to(DEVICE), tensor(6, 2, 32).requires_grad_()
        out, _ = layer(x, None)
        return out, torch.autograd.grad(out, [x, *layer.parameters()], tensor(*out.shape, seed=1))

    wanted = step(fusion=False)
    with patch(backend="triton"):
        torch.testing.assert_close(step(fusion=True), wanted, atol=1e-3, rtol=1e-4)
    assert sorted(kernels()) == ["rope_rotate", "rope_rotate", "rope_split_kv", "rope_split_kv_backward"]
