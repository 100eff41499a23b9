"""Our jobs on one cluster, through Ray's job API."""

import logging
import os
import re
import secrets
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

import stallscope
from stallscope.errors import InputError, StallscopeError

from . import fitness, history
from .target import Target

if TYPE_CHECKING:
    from ray.job_submission import JobDetails

OLDEST_RAY = (2, 61)
STOP_GRACE_S = 20
OUTAGE_S = 120  # for which a job is still followed
_ID = re.compile(r"[a-z]+-\d{8}-\d{6}-[0-9a-f]{4}")
_RAY_SAYS = re.compile(r"Running entrypoint for job |\d{4}-\d\d-\d\d \S+\s+INFO ")


class ConnectionLost(StallscopeError):
    """The dashboard does not answer. A job goes on regardless."""


def new_id(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def check_id(job_id: str) -> None:
    if not _ID.fullmatch(job_id):
        raise InputError(f"{job_id!r} is not the id of a job. `stallscope jobs list` shows them.")


@contextmanager
def reach(target: Target) -> Iterator["Jobs | None"]:
    """None for a head with no dashboard that we can reach."""
    with target.dashboard() as url:
        yield None if url is None else Jobs(url, target)


def no_dashboard(target: Target) -> InputError:
    return InputError(
        f"jobs need the dashboard of {target}, which is off or listens only on the head. "
        "Forward its port and give --address http://127.0.0.1:8265, or use --cluster."
    )


def _client(url: str, target: Target) -> Any:
    import requests
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    class Client(JobSubmissionClient):
        # Every call goes through this private method, which sets no time limit of its own.
        def _do_request(self, method: str, *args: Any, **options: Any) -> Any:
            uploads = method == "PUT"  # the first limit would also be one on sending
            try:
                return super()._do_request(method, *args, timeout=None if uploads else (10, 120), **options)
            except requests.RequestException:
                hint = f"Has `ray up {target}` finished?" if target.cluster else "Check the address and its tunnel."
                raise ConnectionLost(f"the Ray dashboard of {target} does not answer. {hint}") from None
            except AuthenticationError:
                raise _bad_token(target) from None

    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray would let these override the user's flag
        os.environ.pop(name, None)
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = ",".join(filter(None, [bypass, "127.0.0.1", "localhost"]))  # keep the token off a proxy
    for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
        logging.getLogger(name).setLevel(logging.ERROR)
    headers = _headers()
    try:
        client = Client(url, headers=headers)
        version = client._do_request("GET", "/api/version").json()["ray_version"]
    except AuthenticationError:
        raise _bad_token(target) from None
    except (RuntimeError, ValueError, KeyError, requests.RequestException) as error:
        raise InputError(f"{target} is not a Ray dashboard ({error}). Its port is usually 8265.") from None
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_RAY:
        oldest = ".".join(map(str, OLDEST_RAY))
        raise InputError(f"{target} runs Ray {version}, and stallscope needs {oldest} or later. Upgrade its nodes.")
    return client


def _headers() -> dict[str, str] | None:
    """As `ray job` takes them, for a proxy in front of the dashboard. They may hold a secret."""
    text = os.environ.get("RAY_JOB_HEADERS", "").strip()
    try:
        return msgspec.json.decode(text, type=dict[str, str]) if text else None
    except msgspec.DecodeError as error:
        raise InputError(f'RAY_JOB_HEADERS is not a JSON object such as {{"NAME": "VALUE"}}: {error}') from None


def _bad_token(target: Target) -> InputError:
    return InputError(
        f"{target} needs its authentication token, and this machine has none or another. Copy ~/.ray/auth_token "
        "from the head, or set RAY_AUTH_TOKEN. RAY_AUTH_MODE must be the same here as on the cluster."
    )


def package_upload() -> dict[str, Any]:
    """The part of a Ray runtime environment that sends this very package to the nodes."""
    package = Path(stallscope.__file__).parent
    if not (package / "orchestrator").is_dir():
        raise InputError(
            f"{package} cannot be sent to a cluster: it is an editable install of a clone without symbolic links. "
            "Install it with `pip install .`, or clone with core.symlinks=true."
        )
    return {"py_modules": [str(package)], "excludes": ["__pycache__"]}


class Jobs:
    def __init__(self, url: str, target: Target) -> None:
        self.target = target
        self._client = _client(url, target)

    def submit(self, job_id: str, *words: str, code: Path | None = None, about: dict[str, str] | None = None) -> None:
        """Run `entry.py` on the head, with this very package and the zip file `code` as its working folder."""
        environment = package_upload() | {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_GRACE_S)}}
        if code:
            environment["working_dir"] = str(code)
        check = f"exec({Path(fitness.__file__).read_text(encoding='utf-8')!r})"  # on one line, as the log repeats it
        entry = ["python", "-P", "-m", f"{__package__}.entry", *words]
        command = f"{shlex.join(['python', '-c', check])} && exec {shlex.join(entry)}"
        try:
            self._client.submit_job(entrypoint=command, submission_id=job_id, runtime_env=environment, metadata=about)
        except RuntimeError as error:
            raise StallscopeError(f"{self.target} did not accept the job: {error}") from None

    def sweeps(self) -> list["JobDetails"]:
        ours = [job for job in self._client.list_jobs() if (job.metadata or {}).get("stallscope") == "sweep"]
        return sorted(ours, key=lambda job: job.start_time or 0)

    def find(self, job_id: str) -> "JobDetails | None":
        try:
            return self._client.get_job_info(job_id)
        except RuntimeError as error:
            if "status code 404" in str(error):
                return None
            raise ConnectionLost(f"the Ray dashboard of {self.target} fails: {error}") from None

    def get(self, job_id: str) -> "JobDetails":
        if job := self.find(job_id):
            return job
        raise InputError(f"{self.target} has no job {job_id}. `stallscope jobs list` shows those that it has.")

    def log(self, job_id: str) -> list[str]:
        """The whole lines that the job has printed so far."""
        try:
            text = self._client.get_job_logs(job_id)
        except RuntimeError:  # it has not started yet
            return []
        if known := history.recall(job_id):  # advice such as "--resume --out DIR" must name the folder that is here
            text = re.sub(rf"/\S*/runs/{job_id}", lambda _: str(known[1]), text)
        return [line for line in text.split("\n")[:-1] if not _RAY_SAYS.match(line)]

    def wait(self, job_id: str, show: Callable[[str], None] | None = None) -> "JobDetails":
        """Until the job has ended. Polls get rarer, since they take CPU from trials on the head."""
        shown = 0
        started = answered = time.monotonic()
        while True:
            try:
                job, lines = self.get(job_id), self.log(job_id)[shown:] if show else []
            except ConnectionLost:
                if time.monotonic() - answered > OUTAGE_S:
                    raise
                time.sleep(2)
                continue
            shown, answered = shown + len(lines), time.monotonic()
            for line in lines:
                assert show
                show(line)
            if job.status.is_terminal():
                return job
            time.sleep(min(3.0, 0.3 + (time.monotonic() - started) / 15))

    def stop(self, job_id: str) -> "JobDetails":
        if not self.get(job_id).status.is_terminal():
            self._client.stop_job(job_id)
        return self.wait(job_id)

    def download(self, job: "JobDetails", name: str, into: Path) -> bool:
        """Copy a file that the job left beside its log, if there is one. A job has no other way to return a file."""
        import requests

        if not job.driver_node_id:
            return False
        query = {"node_id": job.driver_node_id, "filename": name, "lines": -1, "timeout": 3600}
        with self._client._do_request("GET", "/api/v0/logs/file", params=query, stream=True) as response:
            if not response.ok:
                return False
            try:
                with into.open("wb") as file:
                    file.writelines(response.iter_content(1 << 20))
            except requests.RequestException:
                raise ConnectionLost(f"the connection to {self.target} broke during a download.") from None
        return True


def failure_of(job: "JobDetails") -> StallscopeError:
    """For a job that ended without a result."""
    hint = ""
    if job.driver_exit_code == 127 or "ModuleNotFoundError" in (job.message or ""):
        hint = "\nThe `python` on the nodes' PATH must be the one in which stallscope's dependencies are installed."
    tail = "\n".join((job.message or "").strip().splitlines()[-12:])
    return StallscopeError(f"the job {job.submission_id} {str(job.status).lower()}: {tail}{hint}")
