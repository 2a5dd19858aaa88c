"""Start one `stormlog run` for each rank at once, as a scheduler would."""

from concurrent.futures import ThreadPoolExecutor

from support import cli


def together(folder, commands):
    """Each command is its variables, followed by the arguments of `stormlog run`."""
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda c: cli("run", *c[1:], cwd=folder, env=c[0]), commands))


def slurm(rank, size, job=77, **more):
    names = ("JOB_ID", "STEP_ID", "PROCID", "NTASKS")
    values = dict(zip(names, (job, 0, rank, size), strict=True)) | more
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def summaries(processes):
    return [process.stderr for process in processes if "Full report:" in process.stderr]


def ranks_of(report):
    return [member["process"]["rank"] for member in report["ranks"]["members"]]
