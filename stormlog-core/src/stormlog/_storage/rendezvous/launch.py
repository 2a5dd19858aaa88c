"""What a scheduler or launcher says of this process: its rank, and the job that it is part of."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from zlib import crc32

import attrs

from stormlog._model.format import Placement
from stormlog._model.redaction.commands import command_line

JOB_VARIABLE = "STORMLOG_JOB"

# A rank, the count of ranks and the rank on this host. The innermost launcher comes first, since
# under torchrun a scheduler's variables describe torchrun.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
# Options of torchrun, accelerate, deepspeed and the usual JAX script.
_ADDRESS_OPTIONS = ("rdzv_endpoint", "master_addr", "main_process_ip", "coordinator_address")
_DETAIL_OPTIONS = ("master_port", "main_process_port", "rdzv_id")
_INDEX_OPTIONS = ("node_rank", "machine_rank", "process_id")
_SIZE_OPTIONS = ("nnodes", "num_machines", "num_nodes", "num_processes")
# What a scheduler tells its jobs apart by: Slurm, PBS, LSF, HTCondor, Flux and Cobalt.
_JOB_IDS = (
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_SCRATCH_DIR", "FLUX_ENCLOSING_ID"),
    "COBALT_JOBID",
)
# Slurm numbers the steps of its own from here.
_FIRST_RESERVED_STEP = 0xFFFFFFF0
# Each component of a heterogeneous job has an id.
_SLURM_PART = "SLURM_JOB_ID_HET_GROUP_"


@attrs.frozen(kw_only=True)
class Launch:
    """One start of a job, of which several commands each record a part."""

    # The same for all of them, and fit to name a folder.
    name: str
    # A scheduler's id is never used again. An address is, whenever the job is run again.
    is_unique: bool = False
    # This command's number among them, and their count.
    index: int | None = None
    size: int | None = None
    restart: int = 0
    # Its ranks by other launchers. A batch script may have exported one RANK to all of its tasks.
    other_indexes: tuple[int, ...] = ()


def placement() -> Placement | None:
    if task := _tensorflow_task():
        return task[0]
    for rank_variable, size_variable, local_variable in _RANK_VARIABLES:
        if (rank := _number(rank_variable)) is not None:
            if rank_variable == "SLURM_PROCID" and _is_batch_script():
                return None
            return Placement(
                rank=rank,
                world_size=_number(size_variable),
                local_rank=_number(local_variable),
                restart=_restarts(),
                given_by=rank_variable,
            )
    return None


def scheduled_as(env: Mapping[str, str] | None = None) -> list[str]:
    """The ids of the scheduler's job that a process is in. Each part of one may have its own."""
    env = os.environ if env is None else env
    ids = [f"{name}={env[name]}" for name in _JOB_IDS if env.get(name)]
    # Grid Engine's variable has a name that anyone might use.
    if "SGE_O_WORKDIR" in env and "JOB_ID" in env:
        ids.append(f"JOB_ID={env['JOB_ID']}")
    return ids


def is_another_job(inherited: Collection[str]) -> bool:
    """Whether a scheduler has started this process for another job than the one with these ids."""
    env, new = os.environ, set(scheduled_as()).difference(inherited)
    parts = {f"SLURM_JOB_ID={env[name]}" for name in env if name.startswith(_SLURM_PART)}
    is_part = parts.intersection(inherited) and new <= parts
    # Outside any job, srun makes one for the tasks that it waits for. sbatch marks its own.
    is_awaited = "SLURM_STEP_ID" in env and env.get("ENVIRONMENT") != "BATCH"
    had_job = any(entry.startswith("SLURM_JOB_ID=") for entry in inherited)
    if is_part or (is_awaited and not had_job):
        new.discard(f"SLURM_JOB_ID={env.get('SLURM_JOB_ID')}")
    return bool(new)


def find_launch(command: Sequence[str]) -> Launch | None:
    """None if nothing suggests that another command records part of the same job."""
    place, env = placement(), os.environ
    ranks = (_number(variable) for variable, _, _ in _RANK_VARIABLES)
    own = Launch(
        name="",
        index=place.rank if place else None,
        size=place.world_size if place else None,
        restart=_restarts(),
        other_indexes=tuple(n for n in ranks if place and n is not None and n != place.rank),
    )
    slurm = ".".join(filter(None, map(env.get, ("SLURM_JOB_ID", "SLURM_STEP_ID"))))
    given_by = place.given_by if place else None
    by_address = _by_address(own, command, slurm)

    if name := env.get(JOB_VARIABLE):
        return attrs.evolve(by_address or own, name=_fit(name), is_unique=True)
    if given_by in ("OMPI_COMM_WORLD_RANK", "PMI_RANK") and own.size != 1:
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
        # One byte tells most commands apart, and is too little to confirm a guess at a secret.
        by_command = command_line(command), crc32(ascii(command).encode()) % 256
        return _named(own, "mpi", slurm.partition(".")[0], job or by_command, own.size)
    is_of_a_step = "SLURM_STEP_ID" in env and (own.size or 1) > 1
    if "SLURM_JOB_ID" in env and (is_of_a_step or not by_address):
        # A batch script's commands all ask for one seat, so each is a run of its own.
        index, size = (0, 1) if own.index is None else (own.index, own.size)
        name = _fit(f"slurm-{slurm}")
        return attrs.evolve(own, name=name, is_unique=True, index=index, size=size)
    return by_address


def _by_address(own: Launch, command: Sequence[str], slurm: str) -> Launch | None:
    """The processes of a job that no scheduler names still agree on where they meet."""
    env = os.environ
    if task := _tensorflow_task():
        return _named(own, "tensorflow", slurm, task[1])
    options = _options(command)
    if address := next(filter(None, map(options.get, _ADDRESS_OPTIONS)), None):
        index = next(
            (int(v) for n in _INDEX_OPTIONS if (v := options.get(n, "")).isdecimal()), None
        )
        # "1:4" is an elastic job's least and most.
        sizes = (options.get(name, "").rpartition(":")[2] for name in _SIZE_OPTIONS)
        size = next((int(size) for size in sizes if size.isdecimal()), None)
        if size and size > 1 and "TORCHELASTIC_RUN_ID" not in env:
            node = attrs.evolve(own, index=index, size=size)
            return _named(node, "job", slurm, address, *map(options.get, _DETAIL_OPTIONS), size)
    if own.size == 1:
        return None
    if own.index is not None and "MASTER_ADDR" in env:
        names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
        return _named(own, "job", slurm, *map(env.get, names))
    if address := env.get("JAX_COORDINATOR_ADDRESS") or env.get("TPU_WORKER_HOSTNAMES"):
        indexes = (own.index, _number("JAX_PROCESS_ID"), _number("TPU_WORKER_ID"))
        index = next((index for index in indexes if index is not None), None)
        size = own.size or _number("JAX_NUM_PROCESSES")
        return _named(attrs.evolve(own, index=index, size=size), "jax", slurm, address)
    return None


def _options(command: Sequence[str]) -> dict[str, str]:
    """torchrun also takes each of its options from a variable, as Kubeflow gives them."""
    options = {name[4:].lower(): value for name, value in os.environ.items() if name[:4] == "PET_"}
    # A shell may be given the whole command as one word.
    for name, value in re.findall(r"(?<!\S)--([\w-]+)(?:=| +)([^\s-]\S*)", " ".join(command)):
        options.setdefault(name.replace("-", "_"), value)
    return options


def _tensorflow_task() -> tuple[Placement, str] | None:
    """Its place, numbered as TensorFlow numbers workers, and its cluster."""
    if "RANK" in os.environ:
        return None
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        config = json.loads(os.environ["TF_CONFIG"])
        cluster, task = config["cluster"], config["task"]
        kinds = sorted(cluster, key=lambda kind: (kind != "chief", kind != "worker", kind))
        tasks = [(kind, index) for kind in kinds for index in range(len(cluster[kind]))]
        kind, index = task["type"], int(task["index"])
        place = Placement(
            # An evaluator need not be listed in the cluster.
            rank=tasks.index((kind, index)) if kind in cluster else len(tasks) + index,
            world_size=len(tasks),
            task=str(kind),
            restart=_restarts(),
            given_by="TF_CONFIG",
        )
        return place, json.dumps(cluster, sort_keys=True)
    return None


def _is_batch_script() -> bool:
    """sbatch calls its script task 0, as salloc does its shell, though there is no other."""
    if (step := _number("SLURM_STEP_ID")) is not None:
        return step >= _FIRST_RESERVED_STEP
    return "SLURM_TOPOLOGY_ADDR" in os.environ


def _restarts() -> int:
    return (_number("TORCHELASTIC_RESTART_COUNT") or 0) + (_number("SLURM_RESTART_COUNT") or 0)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _named(launch: Launch, kind: str, *facts: object) -> Launch:
    # A checksum, so that nothing of the environment is stored.
    return attrs.evolve(launch, name=f"{kind}-{crc32(ascii(facts).encode()):08x}")


def _fit(name: str) -> str:
    fit = re.sub(r"[^\w.-]+", "_", name)[:80].strip("_.-")
    return name if fit == name else f"{fit or 'job'}-{crc32(ascii(name).encode()):08x}"
