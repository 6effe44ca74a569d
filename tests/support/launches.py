"""Count what a function would launch on an H100, with XLA's GPU compiler and no GPU.

It needs the `gpu-compiler` extra and `JAX_PLATFORMS=cpu`. Nothing runs: these are not timings.
"""

import dataclasses
import importlib.util
import math
import re
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies

from jaxhmm.backend import platform

AVAILABLE = importlib.util.find_spec("jax_cuda13_plugin") is not None
needs_compiler = pytest.mark.skipif(not AVAILABLE, reason="needs the `gpu-compiler` extra")

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000
}
"""
NO_LAUNCH = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all")
}


class Launch(NamedTuple):
    name: str
    shape: str
    written: int  # bytes, each time
    times: int = 1


@dataclasses.dataclass
class Count:
    """An open loop, whose trip count the compiler does not know, is counted as running once, and
    a `cond` as its dearer branch."""

    each: list[Launch] = dataclasses.field(default_factory=list)  # kernels, copies, library calls
    host_reads: int = 0  # predicates of `cond` and `while` that the host waits for
    open_loops: int = 0
    temporary: int = 0  # bytes
    text: str = dataclasses.field(default="", repr=False)  # the optimised HLO

    @property
    def launches(self):
        return sum(launch.times for launch in self.each)

    @property
    def written(self):
        return sum(launch.times * launch.written for launch in self.each)

    def add(self, other, times=1):
        self.each += [launch._replace(times=launch.times * times) for launch in other.each]
        self.host_reads += times * other.host_reads
        self.open_loops += other.open_loops

    def __repr__(self):
        return (
            f"{self.launches:,} launches, {self.host_reads:,} host reads, {self.open_loops} open "
            f"loops, {self.written / 1e6:,.1f} MB written, {self.temporary / 1e6:,.1f} MB temporary"
        )


def count(function, *arguments, forced=True):
    """Arguments are pytrees of arrays or of `jax.ShapeDtypeStruct`.

    Unless `forced`, choices that are made in Python stay those of this process's own device.
    """
    card = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    there = jax.sharding.SingleDeviceSharding(card.devices[0])
    shapes = jax.tree.map(
        lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=there),
        jax.eval_shape(lambda *given: given, *arguments),
    )
    with platform.as_accelerator(forced):
        # Without its arguments, a program would be compiled for the default device.
        compiled = (
            jax.jit(function, keep_unused=True)
            .lower(*shapes)
            .compile({"xla_gpu_autotune_level": 0})
        )
    found = count_text(compiled.as_text())
    found.temporary = compiled.memory_analysis().temp_size_in_bytes
    return found


class Instruction(NamedTuple):
    name: str
    shape: str
    kind: str
    operands: list[str]
    attributes: str

    def called(self, role):
        return re.search(rf"{role}=%([\w.-]+)", self.attributes)[1]


def count_text(text):
    computations = _parsed(text)

    def visit(computation):
        found, instructions = Count(), computations[computation]
        for each in instructions.values():
            if each.kind == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
                found.add(visit(each.called("body")), int(trips[1]) if trips else 1)
                if not trips:  # its condition is computed and read before and after the body
                    found.add(Count([Launch(each.name, "pred[]", 1, 2)], 2, 1))
            elif each.kind == "conditional":
                names = [name for name in _names(each.attributes) if name in computations]
                branches = list(map(visit, names))
                dearest = max(branches, key=lambda branch: (branch.launches, branch.written))
                loops = sum(branch.open_loops for branch in branches)
                found.add(Count(dearest.each, dearest.host_reads + 1, loops))
            elif each.kind == "call":
                found.add(visit(each.called("to_apply")))
            elif each.kind not in NO_LAUNCH and not each.kind.endswith("-start"):
                begun = instructions[each.operands[0]] if each.kind.endswith("-done") else each
                fused = computations[begun.called("calls")] if "fusion" in begun.kind else {}
                written = _bytes(each.shape) - _left_in_place(fused or instructions, each, fused)
                found.each.append(Launch(each.name, each.shape, max(written, 0)))
        return found

    return dataclasses.replace(visit("ENTRY"), text=text)


def _left_in_place(scope, instruction, fused):
    """An update in place writes only its update."""
    updates = [
        each for each in fused.values() or [instruction] if each.kind == "dynamic-update-slice"
    ]
    return sum(_bytes(each.shape) - _bytes(scope[each.operands[1]].shape) for each in updates)


def _parsed(text):
    computations = {}
    for line in text.splitlines():
        if start := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            current = computations["ENTRY" if start[1] else start[2]] = {}
        elif parts := re.match(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", line):
            name, shape, kind, operands, attributes = parts.groups()
            current[name] = Instruction(name, shape, kind, _names(operands), attributes)
    return computations


def _names(text):
    return re.findall(r"%([\w.-]+)", text)


def _bytes(shape):
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8
        for bits, sizes in arrays
    )
