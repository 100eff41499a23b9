import pytest

from stallscope.tracer.place import from_variables

BATCH = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8"
SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=2 SLURM_NODEID=1 SLURM_STEP_NUM_NODES=3"
SRUN += " SLURM_STEP_TASKS_PER_NODE=3(x2),2"
OMPI = " ".join(f"OMPI_COMM_WORLD_{each}" for each in ("RANK=3", "SIZE=4", "LOCAL_RANK=1", "LOCAL_SIZE=2"))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (0, 1, 0, 1, 1)),
        (BATCH, (0, 1, 0, 1, 1)),
        (SRUN, (5, 8, 2, 3, 3)),
        (f"{SRUN} SLURM_PROCID=7 SLURM_LOCALID=1 SLURM_NODEID=2", (7, 8, 1, 2, 3)),
        (f"{SRUN} RANK=5 WORLD_SIZE=8", (5, 8, 2, 3, 3)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", (5, 8, 2, 3, 3)),
        (f"{SRUN} RANK=5 WORLD_SIZE=32 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (5, 32, 1, 4, 8)),
        (f"{BATCH} {OMPI}", (3, 4, 1, 2, 2)),
        (f"{SRUN} {OMPI}", (3, 4, 1, 2, 2)),
        (f"{BATCH} PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (3, 4, 1, 2, 2)),
        ("RANK=1 WORLD_SIZE=4", (1, 4, 0, None, None)),
        ("RANK= WORLD_SIZE=x LOCAL_RANK=-1", (0, 1, 0, 1, 1)),
    ],
)
def test_the_innermost_launcher_gives_the_place(variables, place):
    assert from_variables(dict(each.split("=") for each in variables.split()))[:5] == place
