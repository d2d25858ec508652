"""The handle of the Megatron-Core patch, and what the patch does to Megatron's checks of a config."""

import inspect
import itertools
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.integrations.megatron.test_rotation import ROPE_UTILS, group, settings
from tests.runtime.torch_side.helpers import tensor
from torch_rope.integrations.megatron import _rerouting, _rotation, patch

pytestmark = pytest.mark.megatron

SIZES = {"num_layers": 1, "hidden_size": 64, "num_attention_heads": 2}


@pytest.fixture
def host():
    from megatron import core
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer import TransformerConfig, attention

    def state():
        return rope_utils.apply_rotary_pos_emb, attention.apply_rotary_pos_emb, TransformerConfig.__post_init__

    return SimpleNamespace(core=core, utils=rope_utils, Config=TransformerConfig, state=state)


def backends(rotate):
    with mock.patch.object(_rotation, "apply", wraps=_rotation.apply) as spy:
        rotate(tensor(2, 1, 1, 8), tensor(2, 1, 1, 8), settings(), cp_group=group())
    return [call.kwargs["backend"] for call in spy.call_args_list]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_newest_patch_that_remains_is_in_force(host, order):
    before, given = host.state(), dict(enumerate(["torch", "triton", "torch"]))
    handles = [patch(backend=given[0])]
    kept = host.utils.apply_rotary_pos_emb  # As a model keeps the mHC functions.
    handles += [patch(backend=given[index]) for index in (1, 2)]
    assert handles[0].patched == handles[2].patched
    for index in order:
        assert host.Config(**SIZES, apply_rope_fusion=True).apply_rope_fusion
        handles[index].undo()
        del given[index]
        assert backends(host.utils.apply_rotary_pos_emb) == backends(kept) == [*given.values()][-1:]
    assert host.state() == before


def test_a_patch_that_fails_halfway_leaves_nothing(host):
    before = host.state()
    with mock.patch.object(_rerouting.Rerouting, "names", side_effect=KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            patch()
        assert host.state() == before
    with patch(backend="torch"):
        assert backends(host.utils.apply_rotary_pos_emb) == ["torch"]


def test_a_class_that_stands_in_for_a_module_is_passed_over(host, monkeypatch):
    before = host.state()
    monkeypatch.setitem(sys.modules, "stand_in", type("StandIn", (), {"rotate": before[0]}))
    with patch(backend="torch"):
        assert backends(host.utils.apply_rotary_pos_emb) == ["torch"]
    assert host.state() == before


def test_undo_keeps_a_later_wrapper_of_the_configs_checks_and_restores_them(host, monkeypatch):
    monkeypatch.setattr(host.Config, "__post_init__", host.Config.__post_init__)  # So that it is put back.
    with patch():
        ours = host.Config.__post_init__
        host.Config.__post_init__ = theirs = lambda config: ours(config)
    assert host.Config.__post_init__ is theirs
    with pytest.raises((ValueError, TypeError, ImportError)):  # Without Transformer Engine.
        host.Config(**SIZES, apply_rope_fusion=True)


def test_only_the_checks_for_transformer_engine_are_silenced(host):
    source = inspect.getsource(host.Config.__post_init__)
    reads = [line.strip() for line in source.splitlines() if "self.apply_rope_fusion" in line]
    if "experimental_attention_variant" in source:
        sparse = SIZES | {"experimental_attention_variant": "dsa", "add_bias_linear": False}
        with patch():
            host.Config(**sparse)
            with pytest.raises(AssertionError) as refusal:
                host.Config(**sparse, apply_rope_fusion=True)
        reads.remove(f'assert not self.apply_rope_fusion, "{refusal.value}"')
    assert reads == ["if self.apply_rope_fusion:"]


def test_every_module_that_calls_a_private_helper_is_reported(host):
    root, call = (
        Path(host.core.__file__).parent,
        re.compile(r"(?<![\w.])(?<!def )_(apply_rotary_pos_emb_\w+|rotate_half)\("),
    )
    files = [path for path in root.rglob("*.py") if call.search(path.read_text(encoding="utf-8"))]
    callers = {".".join(["megatron.core", *path.relative_to(root).with_suffix("").parts]) for path in files}
    with patch() as handle:
        assert callers - {name.rpartition(".")[0] for name in handle.skipped} == {ROPE_UTILS}


def test_the_report(host):
    with patch(backend="triton") as handle:
        lines = handle.report().splitlines()
    assert lines[0] == f"{ROPE_UTILS}.apply_rotary_pos_emb: runs on the kernel"
    assert any(
        line.endswith("flash_decode: left as it was: with this option, FlashAttention rotates") for line in lines
    )
