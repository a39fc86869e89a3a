"""The GPUs that a plan can be made for, as devices that XLA compiles for and nothing can run on."""

from dataclasses import dataclass, replace
from typing import Any

from jax.experimental import topologies

from jaxdiff.distributed import hardware
from jaxdiff.errors import UserError, first_line, require

_DEVICES_A_HOST = 8
MOST_DEVICES = 1024


@dataclass(frozen=True)
class Card:
    """The makers' figures for the SXM models, as XLA's own device specifications give them."""

    name: str
    memory: int  # bytes
    bandwidth: int  # bytes a second
    capability: int
    cores: int
    units_a_core: int
    gigahertz: float
    shared_memory: int  # bytes a core
    l2_cache: int

    @property
    def flops(self) -> float:
        """The peak FLOPs a second, in dense bfloat16 matmuls."""
        return hardware.makers_flops(self.name) or 0.0


_H100 = Card(
    name="NVIDIA H100 80GB HBM3",
    memory=84_942_979_072,
    bandwidth=3_352_320_000_000,
    capability=9,
    cores=132,
    units_a_core=128,
    gigahertz=1.98,
    shared_memory=233_472,
    l2_cache=50 << 20,
)
CARDS = {
    "a100": Card(
        name="NVIDIA A100-SXM4-80GB",
        memory=85_100_068_864,
        bandwidth=2_039_040_000_000,
        capability=8,
        cores=108,
        units_a_core=64,
        gigahertz=1.41,
        shared_memory=167_936,
        l2_cache=40 << 20,
    ),
    "h100": _H100,
    "h200": replace(_H100, name="NVIDIA H200", memory=151_397_597_184, bandwidth=4_800_000_000_000),
}


def absent_devices(card: Card, count: int) -> list[Any]:
    """Returns `count` of these cards, eight to a host."""
    require(1 <= count <= MOST_DEVICES, f"--devices must be from 1 to {MOST_DEVICES}.")
    per_host = min(count, _DEVICES_A_HOST)
    require(
        count % per_host == 0, f"Past one host, --devices must be a multiple of {_DEVICES_A_HOST}."
    )
    require(
        hardware.has_cuda_plugin(),
        "--mode=plan needs XLA's compiler for NVIDIA cards, though no GPU. "
        "It is in jaxdiff's cuda extra: pip install '.[cuda]'.",
    )
    try:
        topology = f"1x{count // per_host}x{per_host}"
        return topologies.get_topology_desc(
            platform="cuda", target_config=_target(card), topology=topology
        ).devices
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The cuda extra is installed, but its compiler did not load: {first_line(error)}"
        ) from error


def _target(card: Card) -> str:
    """Returns XLA's GpuTargetConfigProto, as text."""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {card.capability} }}
            core_count: {card.cores}
            fpus_per_core: {card.units_a_core}
            clock_rate_ghz: {card.gigahertz}
            device_memory_size: {card.memory}
            memory_bandwidth: {card.bandwidth}
            l2_cache_size: {card.l2_cache}
            shared_memory_per_core: {card.shared_memory}
            shared_memory_per_block_optin: {card.shared_memory - 1024}
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: 2048
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """
