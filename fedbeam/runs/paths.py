"""Where everything lies in a run folder. docs/run-folder.md describes the format."""

import posixpath
from collections.abc import Iterable

RUN = "run.json"
UPLOADS = "uploads"
CLIENTS = "clients"
ROUNDS = "rounds"
CHANGES = f"{ROUNDS}/changes"
PRIVATE = "private"
ATTEMPTS = f"{PRIVATE}/attempts"
COHORTS = f"{PRIVATE}/cohorts"
EXPIRED = f"{PRIVATE}/expired"
IMPORTS = f"{PRIVATE}/imports"
LATE = f"{PRIVATE}/late.json"
PARTICIPATIONS = f"{PRIVATE}/participations"
SCRATCH = f"{PRIVATE}/scratch"
SOURCES = f"{PRIVATE}/sources"
STALL = f"{PRIVATE}/stall.json"
STATE = f"{PRIVATE}/state"

# The names of a commit's outputs.
PLAN = "plan.pb"
CLIENT_PLAN = f"{CLIENTS}/plan.pb"
SAVEPOINT = "savepoint.ckpt"
METRICS = "metrics.json"
CLIENT_INIT = "client_init.ckpt"
SLICES = "slices"
INTERMEDIATE = "intermediate_state.ckpt"

OWN = (RUN, PLAN, "model.json", UPLOADS, CLIENTS, ROUNDS, PRIVATE)
"""All that fedbeam keeps directly in a run folder."""

# In a model run, the outputs of those names are these files.
MODEL_FILES = {
    PLAN: "model.json",
    CLIENT_PLAN: f"{CLIENTS}/config.json",
    SAVEPOINT: "savepoint.safetensors",
    CLIENT_INIT: "model.safetensors",
}


def numbered(prefix: str, round: int) -> str:
    return f"{prefix}/{round:06d}"


def numbers(names: Iterable[str]) -> list[int]:
    """Returns the rounds among the names of a prefix's children."""
    return sorted(int(n) for n in names if n.isascii() and n.isdigit() and n == f"{int(n):06d}")


def commit(round: int) -> str:
    return f"{numbered(ROUNDS, round)}/commit.json"


def change(revision: int) -> str:
    return f"{numbered(CHANGES, revision)}.json"


def changed_task(sha256: str) -> str:
    """Returns where a change keeps a plan, or what clients get of one."""
    return f"{CHANGES}/{sha256}"


def replaced(path: str, sha256: str) -> str:
    """Returns where a published file stays, once a change has put another in its place."""
    return posixpath.join(posixpath.dirname(path), f"replaced-{sha256}")


def uploads(round: int) -> str:
    return numbered(UPLOADS, round)


def cohort_keys(round: int, cohort: str) -> str:
    return f"{numbered(COHORTS, round)}/{cohort}"


def scratch(round: int, job: str) -> str:
    return f"{numbered(SCRATCH, round)}/{job}"


def attempt(round: int, attempt: str) -> str:
    return f"{numbered(ATTEMPTS, round)}/{attempt}"


def import_record(round: int) -> str:
    return f"{numbered(IMPORTS, round)}/start.json"


def slice_name(served_at: str, key: int) -> str:
    return f"{SLICES}/{served_at}/{key}"


def is_for_clients(name: str) -> bool:
    return name == CLIENT_INIT or name.startswith(f"{SLICES}/")


def is_state(name: str) -> bool:
    """Whether the next round starts from the output of this name."""
    return name not in (METRICS, PLAN, CLIENT_PLAN)


def published(round: int, name: str, is_model: bool = False) -> str:
    """Returns where the output `name` of this round's commit goes."""
    file = MODEL_FILES.get(name, name) if is_model else name
    if name in (PLAN, CLIENT_PLAN):
        return file
    if name in (SAVEPOINT, METRICS):
        return f"{numbered(ROUNDS, round)}/{file}"
    return f"{numbered(CLIENTS if is_for_clients(name) else STATE, round + 1)}/{file}"


def imported(round: int, import_id: str, name: str) -> str:
    """Returns where a file goes that this round starts from in place of the last commit's."""
    prefix = CLIENTS if is_for_clients(name) else STATE
    return f"{numbered(prefix, round)}/imported-{import_id}/{name}"
