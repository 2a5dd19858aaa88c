"""A process's place in a distributed job."""

import os
from collections.abc import Mapping
from typing import Any

IDENTITY = ("job_id", "rank", "local_rank", "world_size")

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_LAUNCHERS = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
)


def resolve_distributed_identity(
    *,
    job_id: str | None = None,
    rank: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Fill in what is not given from `metadata`, then from the launcher's variables.

    `env` is this process's environment by default. Raises ValueError for an impossible rank.
    """
    given = dict(zip(IDENTITY, (job_id, rank, local_rank, world_size), strict=True))
    found: dict[str, Any] = {}
    for source in (_from_launcher(os.environ if env is None else env), metadata or {}, given):
        found |= {name: source[name] for name in IDENTITY if source.get(name) is not None}
    identity = {"job_id": found.get("job_id"), "rank": found.get("rank", 0)}
    identity["local_rank"] = found.get("local_rank", identity["rank"])
    identity["world_size"] = found.get("world_size", 1)
    for name in IDENTITY[1:]:
        if isinstance(identity[name], str) and identity[name].strip().isdecimal():
            identity[name] = int(identity[name])
    check_identity(identity)
    return identity


def _from_launcher(env: Mapping[str, str]) -> dict[str, str | None]:
    found = {"job_id": next(filter(None, map(env.get, _JOB_VARIABLES)), None)}
    for variables in _LAUNCHERS:
        rank, local_rank, world_size = (env.get(name) or None for name in variables)
        if rank and world_size:
            return {**found, "rank": rank, "local_rank": local_rank, "world_size": world_size}
    return found


def check_identity(record: Mapping[str, Any]) -> None:
    job_id, world_size = record.get("job_id"), record.get("world_size", 1)
    if not (job_id is None or (isinstance(job_id, str) and job_id.strip())):
        raise ValueError(f"job_id must be a non-empty string, not {job_id!r}")
    check_integer("world_size", world_size, 1)
    for name in ("rank", "local_rank"):
        check_integer(name, record.get(name, 0), 0)
        if record.get(name, 0) >= world_size:
            raise ValueError(f"{name} must be < world_size: {record[name]} of {world_size}")


def check_integer(name: str, value: object, least: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or abs(value) >= 2**64:
        raise ValueError(f"{name} must be an integer, not {value!r:.40}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be >= {least}, not {value}")
