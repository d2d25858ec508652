"""`torch_rope.integrations.megatron.patch` on the installed Megatron-Core."""

import contextlib
import functools
import importlib
import inspect
import sys
import warnings
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks import megatron_gpt
from shared_specs import _backends
from tests.machine import DEVICE, GPU
from tests.runtime.torch_side.helpers import tensor
from torch_rope.integrations.megatron import _rotation, patch

pytestmark = pytest.mark.megatron

ROPE_UTILS = "megatron.core.models.common.embeddings.rope_utils"
CU = [0, 8, 32, 48]


@pytest.fixture
def utils():
    return importlib.import_module(ROPE_UTILS)


@pytest.fixture
def launches():
    with mock.patch.object(_rotation, "apply", wraps=_rotation.apply) as spy:
        yield lambda: sum(call.kwargs["backend"] == "triton" for call in spy.call_args_list)


def settings(**changes):
    plain = {"apply_rope_fusion": False, "rotary_interleaved": False, "multi_latent_attention": False}
    return SimpleNamespace(**plain | {"mrope_section": None} | changes)


def group(size=1, rank=0):
    return SimpleNamespace(size=lambda: size, rank=lambda: rank)


def takes(utils, name):
    return name in inspect.signature(utils.apply_rotary_pos_emb).parameters


def compare(utils, launches, t, freqs, config, **options):
    """Newer arguments are dropped for an older release. Unpatched, fusion would need Transformer Engine."""
    options = {name: value for name, value in {"cp_group": group(), **options}.items() if takes(utils, name)}

    def outcome(config):
        out = utils.apply_rotary_pos_emb(t, freqs, config, **options)
        return out, out.is_contiguous(), torch.autograd.grad(out, t, tensor(*out.shape, seed=2))

    wanted = outcome(config)
    with patch(backend="triton"):
        for fusion in (False, True):
            torch.testing.assert_close(outcome(settings(**vars(config) | {"apply_rope_fusion": fusion})), wanted)
    assert launches() == 2


FLAGS = {
    "plain": ({}, {}),
    "interleaved": ({"rotary_interleaved": True}, {"mscale": 1.3}),
    "mla": ({"multi_latent_attention": True}, {"mla_rotary_interleaved": None, "mscale": 0.7}),
    "mla flag off": ({"multi_latent_attention": True}, {}),
    "mla adjacent": ({}, {"mla_rotary_interleaved": True, "mla_output_remove_interleaving": True, "inverse": True}),
    "inverse": ({}, {"inverse": True, "mscale": 1.3}),
}


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("batch", [1, 2], ids=["shared", "per batch or mrope"])
def test_batched(utils, launches, flags, batch):
    t = tensor(5, 2, 3, 40).requires_grad_()[..., :24]
    config = settings(mrope_section=[4, 2, 2] if batch > 1 else None, **FLAGS[flags][0])
    compare(utils, launches, t, tensor(5, batch, 1, 16, seed=1), config, **FLAGS[flags][1])


@pytest.mark.covering
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize(("size", "rank"), [(1, 0), (2, 1), (4, 2)])
@pytest.mark.parametrize(("rows", "longest"), [(24, 24), (48, 24), (24, None), (48, None), (60, None)])
def test_packed(utils, launches, flags, size, rank, rows, longest):
    t, cu = tensor(48 // size, 2, 24).requires_grad_(), torch.tensor(CU, dtype=torch.int32, device=DEVICE)
    options = {"cu_seqlens": cu, "cp_group": group(size, rank), "max_seqlen": longest, **FLAGS[flags][1]}
    compare(utils, launches, t, tensor(rows, 1, 1, 16, seed=1), settings(**FLAGS[flags][0]), **options)


def test_one_row_for_all_tokens_and_a_tensor_without_heads(utils, launches):
    compare(utils, launches, tensor(5, 2, 16).requires_grad_(), tensor(1, 2, 16), settings())


def test_no_group_means_the_global_one_or_a_single_rank(utils):
    from megatron.core import parallel_state

    t, freqs, cu = tensor(24, 2, 16), tensor(24, 1, 1, 16), torch.tensor(CU, device=DEVICE)
    with patch(backend="triton"):
        rotate = utils.apply_rotary_pos_emb
        assert torch.equal(rotate(t, freqs, settings(), cu[:2] * 3), rotate(t[:, None], freqs, settings())[:, 0])
        with mock.patch.object(parallel_state, "_CONTEXT_PARALLEL_GROUP", group(2, 1)):
            assert torch.equal(rotate(t, freqs, settings(), cu), rotate(t, freqs, settings(), cu, cp_group=group(2, 1)))


def test_padding_stays_finite_and_a_sequence_that_does_not_divide_gives_nan(utils):
    t, freqs = tensor(12, 2, 16), tensor(6, 1, 1, 16)
    with patch(backend="triton"):
        padded, uneven = (
            utils.apply_rotary_pos_emb(t, freqs, settings(), torch.tensor(cu, device=DEVICE), cp_group=group(size))
            for cu, size in [([0, 8, 10], 1), ([0, 5, 24], 2)]
        )
    assert padded.isfinite().all()
    assert uneven.isnan().all()


def test_where_transformer_engine_would_have_run_rows_stay_positions(utils):
    t, freqs, cu = tensor(48, 2, 16), tensor(48, 1, 1, 16), torch.tensor(CU, device=DEVICE)
    wanted = utils.apply_rotary_pos_emb(t, freqs[:24], settings(), cu, cp_group=group())
    exec("def fused_apply_rotary_pos_emb_thd(): ...", vars(utils), engine := {})  # As Megatron has it with the engine.
    with mock.patch.multiple(utils, **engine), patch():
        torch.testing.assert_close(utils.apply_rotary_pos_emb(t, freqs, settings(apply_rope_fusion=True), cu), wanted)


@pytest.mark.parametrize(("release", "packed", "warns"), [("0.19.2", False, True), ("0.20.1", True, False)])
def test_what_older_releases_hand_to_transformer_engine(utils, monkeypatch, release, packed, warns):
    def original(t, freqs, config, cu_seqlens, mscale, max_seqlen): ...

    monkeypatch.setattr(_backends, "_warned", set())
    rotate = _rotation.Rerouted(original, release, has_engine=True, backend="torch")
    t, freqs, cu, fused = (
        tensor(48, 2, 16),
        tensor(48, 1, 1, 16),
        torch.tensor(CU, device=DEVICE),
        settings(apply_rope_fusion=True),
    )
    by_position, by_token = (rotate(t, freqs, settings(), cu, 1.0, longest) for longest in (48, 24))
    assert torch.equal(rotate(t, freqs, fused, cu, 1.0, 24), by_position)
    with pytest.warns(RuntimeWarning, match="can drop") if warns else contextlib.nullcontext():
        assert torch.equal(rotate(t, freqs, fused, cu, 2.0, 24), 2 * (by_token if packed else by_position))


def test_someone_elses_change_is_kept_and_reported(utils, monkeypatch):
    name = "apply_rotary_pos_emb"
    original = getattr(utils, name)
    monkeypatch.setattr(utils, name, functools.wraps(original)(lambda t, freqs, **rest: original(t, freqs / 4, **rest)))
    before = utils.apply_rotary_pos_emb
    with pytest.warns(RuntimeWarning, match="patched nothing.*other code has replaced it"), patch() as handle:
        assert (handle.patched, list(handle.skipped)) == ([], [f"{ROPE_UTILS}.{name}"])
        assert utils.apply_rotary_pos_emb is before


@pytest.mark.parametrize("heads", [1, 2], ids=["kernel", "original"])
def test_compiles_as_one_graph(utils, heads):
    t, freqs, config, ranks = tensor(5, 2, 2, 16), tensor(5, 1, heads, 16), settings(), group()
    wanted = utils.apply_rotary_pos_emb(t, freqs, config, cp_group=ranks)
    torch.compiler.reset()
    with patch(backend="triton"):
        rotate = torch.compile(
            lambda t: utils.apply_rotary_pos_emb(t, freqs, config, cp_group=ranks), fullgraph=True, backend="aot_eager"
        )
        torch.testing.assert_close(rotate(t), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [24, None])
def test_packed_calls_never_wait_for_the_device(utils, longest):
    t, freqs, cu = tensor(24, 2, 16).requires_grad_(), tensor(48, 1, 1, 16), torch.tensor(CU, device=DEVICE)
    with patch(backend="triton"):
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                out = utils.apply_rotary_pos_emb(t, freqs, settings(), cu, cp_group=group(2, 1), max_seqlen=longest)
                (grad,) = torch.autograd.grad(out, t, out)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert grad.isfinite().all()


def test_importers_before_and_after_are_rerouted_and_restored(utils, monkeypatch):
    from megatron.core.transformer import TransformerConfig, attention

    original, check = utils.apply_rotary_pos_emb, TransformerConfig.__post_init__
    namesake, late = ModuleType("namesake"), ModuleType("late")
    namesake.apply_rotary_pos_emb = print
    monkeypatch.setitem(sys.modules, "namesake", namesake)
    handle = patch()
    try:
        monkeypatch.setitem(sys.modules, "late", late)
        exec(f"from {ROPE_UTILS} import apply_rotary_pos_emb as rotate", vars(late))
        assert late.rotate is attention.apply_rotary_pos_emb is utils.apply_rotary_pos_emb is not original
        assert {f"{name}.apply_rotary_pos_emb" for name in (ROPE_UTILS, attention.__name__)} <= set(handle.patched)
        assert namesake.apply_rotary_pos_emb is print
    finally:
        handle.undo()
    assert late.rotate is attention.apply_rotary_pos_emb is utils.apply_rotary_pos_emb is original
    assert TransformerConfig.__post_init__ is check
    with patch() as again:
        handle.undo()
        assert again is not handle
        assert utils.apply_rotary_pos_emb is not original


def test_what_we_do_not_know_goes_to_the_original_with_one_warning(utils, monkeypatch, launches):
    source = "def apply_rotary_pos_emb(t, freqs, config, cu_seqlens=None, shift=0):\n"
    source += "    return _original(t, freqs + shift, config, cp_group=0)"
    exec(source, vars(utils), defined := {})  # As a later release would define it.
    newer = defined["apply_rotary_pos_emb"]
    monkeypatch.setattr(utils, "_original", utils.apply_rotary_pos_emb, raising=False)
    monkeypatch.setattr(utils, "apply_rotary_pos_emb", newer)
    monkeypatch.setattr(_backends, "_warned", set())
    t, per_head, fused = tensor(5, 2, 3, 16), tensor(5, 1, 3, 16), settings(apply_rope_fusion=True)
    with patch(backend="triton"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rotate, freqs = utils.apply_rotary_pos_emb, per_head[:, :, :1]
        outs = [rotate(t, freqs, fused, shift=1), rotate(t, freqs, fused, None, 1), rotate(t, per_head, fused)]
    wanted = [newer(t, freqs, settings(), shift=1)] * 2 + [newer(t, per_head, settings())]
    assert all(map(torch.equal, outs, wanted))
    ours = [str(each.message) for each in caught if "rope-kernels" in str(each.message)]
    assert (["'shift'" in message for message in ours], launches(), fused.apply_rope_fusion) == ([True, False], 0, True)


@pytest.fixture
def one_rank(monkeypatch):
    """Megatron asks for a GPU in a few places where a CPU does as well."""
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    def uncached(embedding, length, offset, *_):
        return embedding._get_emb_and_scale(length, offset)

    if not GPU:
        monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
        monkeypatch.setattr(CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext())
        monkeypatch.setattr(RotaryEmbedding, "_get_cached_emb", uncached, raising=False)
    with megatron_gpt.one_rank(), torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize(("kind", "interleaved"), [("rope", False), ("rope", True), ("mrope", False)])
def test_a_real_gpt_gives_the_same_loss_and_gradients(one_rank, launches, kind, interleaved):
    tokens, positions = torch.randint(64, (2, 8), device=DEVICE), torch.randint(50, (3, 2, 8), device=DEVICE)
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "init_method_std": 0.3}
    options = {"rotary_interleaved": interleaved, "mrope_section": [4, 2, 2] if kind == "mrope" else None}

    def step(fusion):
        model = megatron_gpt.build(
            8, 64, kind, apply_rope_fusion=fusion, use_cpu_initialization=True, **sizes, **options
        )
        assert model.config.apply_rope_fusion == fusion
        loss = megatron_gpt.loss(model.to(DEVICE), tokens, positions if kind == "mrope" else positions[0])
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    wanted = step(fusion=False)
    with patch(backend="triton"):
        torch.testing.assert_close([step(fusion=False), step(fusion=True)], [wanted, wanted], atol=1e-5, rtol=1e-4)
    assert launches() == 8
    with pytest.raises((ValueError, TypeError, ImportError)):  # Without Transformer Engine, as before the patch.
        step(fusion=True)
