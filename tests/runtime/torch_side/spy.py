"""Watches the Triton launches. A profiler cannot see the interpreter's."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from torch_rope._runtime import arguments, compat, plans
from torch_rope._runtime.launch import Launch


class Launched(NamedTuple):
    name: str
    arguments: dict


@contextlib.contextmanager
def launches(run=True):
    """The interpreter copies tensors, which a test that counts copies avoids by not letting the kernels `run`."""
    found, original = [], Launch.__call__

    def record(launch, tensors, *rest):
        named = dict(zip(launch.kernel.arg_names, launch.bind(tensors), strict=True))
        found.append(Launched(launch.kernel.fn.__name__, named))
        if run:
            original(launch, tensors, *rest)

    with mock.patch.object(Launch, "__call__", record):
        yield found


def largest_allocation(function, *arguments):
    """In bytes. The profiler's own sums hide a buffer that is freed before its caller returns."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        function(*arguments)
    return max(event.nbytes() for event in profiler.profiler.kineto_results.events())


def rotations(found):
    """The names of the kernels that rotated."""
    return [each.name for each in found if "by" in each.arguments]


def checks_forbidden():
    """Fails any call that does not go straight to its launch."""
    return mock.patch.object(arguments, "_check_placement", side_effect=AssertionError("the call went the long way"))


def planning_forbidden():
    """Fails any kernel, forward or backward, that has to look for its plan."""
    return mock.patch.object(plans, "route", side_effect=AssertionError("a kernel went the long way"))


def repeats_forbidden():
    """Sends every call the long way."""
    return mock.patch.object(compat, "is_watched", return_value=True)
