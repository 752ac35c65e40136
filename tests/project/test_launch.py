"""The launch scripts, with mock executables in place of Slurm, nvidia-smi and pip."""

import configparser
import os
import shutil
import signal
import subprocess
import time

import pytest
from helpers import ROOT

# Records pip's requirement, and gives each virtual environment a pguide that records its calls.
MOCK_PYTHON = r"""
case $2 in
  venv)
    mkdir -p "$3/bin"
    cp "$0" "$3/bin/python" && cp "$0" "$3/bin/pip" && cp "$MOCKS/mock_pguide" "$3/bin/pguide" ;;
  pip) echo "${0%/bin/python} ${*: -1}" >>"$MOCKS/installs" ;;
esac
"""
# Like a training task, it saves with a delay after SIGTERM.
MOCK_SRUN = r"""
trap 'sleep 0.3; echo saved >>events; exit "$STATUS_AFTER_SAVE"' TERM
echo "$JAX_PLATFORMS $*" >arguments
echo $$ >pid.tmp && mv pid.tmp pid
for _ in {1..1000}; do
  [[ -e finish ]] && exit 3
  sleep 0.01
done
"""


@pytest.fixture
def mocks(tmp_path):
    """A PATH with the mocks and basic tools only, so that a real nvidia-smi is never found."""
    directory = tmp_path / "mocks"
    directory.mkdir()
    for name in ("bash", "cksum", "cp", "dirname", "grep", "mkdir", "mv", "sleep"):
        (directory / name).symlink_to(shutil.which(name))
    return directory


def write_mock(path, body):
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o700)


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def run_script(tmp_path, mocks):
    project = tmp_path / "my project"
    shutil.copytree(ROOT / "launch", project / "launch")
    for name in ("setup.cfg", ".python-version"):
        shutil.copy(ROOT / name, project)
    (tmp_path / "lfm.pth").touch()
    write_mock(mocks / "mock_python", MOCK_PYTHON)
    write_mock(mocks / "mock_pguide", 'echo "$1 ${JAX_PLATFORMS:-unset}" >>"$MOCKS/calls"')

    def run_with_mocks(command, gpus, cudnn_versions=(), **variables):
        if gpus is not None:
            write_mock(mocks / "nvidia-smi", f"echo '{gpus}'")
        for version in cudnn_versions:
            packages = project / ".venv/lib/python3.14/site-packages"
            (packages / f"nvidia_cudnn_cu{version}-9.0.dist-info").mkdir(parents=True)
        name, *flags = command.split()
        env = {"PATH": mocks, "MOCKS": mocks, "PYTHON": mocks / "mock_python", "HOME": tmp_path}
        env |= variables
        command = [f"my project/launch/{name}", *flags]
        result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        return result, read_lines(mocks / "installs"), read_lines(mocks / "calls")

    return run_with_mocks


def test_the_extras_name_both_cuda_versions():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = config["options.extras_require"]
    assert (extras["cuda"].strip(), extras["cuda12"].strip()) == ("jax[cuda13]", "jax[cuda12]")


@pytest.mark.parametrize("command", ["quickstart.sh", "table1.sh", "multi_gpu.sh train"])
@pytest.mark.parametrize(
    ("gpus", "extra"),
    [
        ("580.65.06, 7.5", "cuda"),
        ("610.1, 12.0", "cuda"),
        ("575.57.08, 9.0", "cuda12"),
        ("580.65.06, 7.0\n580.65.06, 9.0", "cuda12"),
    ],
)
def test_scripts_install_and_require_cuda(run_script, command, gpus, extra):
    result, installs, calls = run_script(command, gpus)
    assert result.returncode == 0, result.stderr
    assert installs == [f".venv .[{extra}]"]
    assert {call.split()[1] for call in calls} == {"cuda,cpu"}


def test_a_checkpoint_is_imported_on_the_cpu_in_the_same_environment(run_script):
    _, installs, calls = run_script("table6.sh --lfm_unet=lfm.pth", "550.54, 8.0")
    assert installs == [".venv .[cuda12]"]
    assert calls[:2] == ["import cpu", "encode cuda,cpu"]


def test_an_existing_cuda_12_installation_stays_on_cuda_12(run_script):
    assert run_script("quickstart.sh", "580.1, 9.0", [12])[1] == [".venv .[cuda12]"]


@pytest.mark.parametrize(
    ("gpus", "variables", "expected_text"),
    [(None, {}, "nvidia-smi"), ("580.1, 9.0", {"JAX_PLATFORMS": "cpu"}, "")],
)
def test_the_cpu_is_used_with_a_notice_or_on_request(run_script, gpus, variables, expected_text):
    result, installs, _ = run_script("table1.sh", gpus, **variables)
    assert (result.returncode, installs) == (0, [".venv ."])
    assert expected_text in result.stderr


@pytest.mark.parametrize(
    ("command", "gpus", "cudnn_versions", "expected_text"),
    [
        ("multi_gpu.sh train", None, [], "driver"),
        ("multi_gpu.sh train", "No devices were found", [], "No devices were found"),
        ("table1.sh", "", [], "JAX_PLATFORMS=cpu"),
        ("table1.sh", "520.61, 8.0", [], "525"),
        ("quickstart.sh", "550.54, 3.7", [], "5.2"),
        ("table1.sh", "550.54, 8.0", [13], ".venv"),
        ("quickstart.sh", "580.1, 8.0", [12, 13], ".venv"),
    ],
)
def test_an_unusable_gpu_stops_the_script(run_script, command, gpus, cudnn_versions, expected_text):
    result, installs, calls = run_script(command, gpus, cudnn_versions)
    assert (result.returncode, installs, calls) == (1, [], [])
    assert expected_text in result.stderr


@pytest.fixture
def start_slurm_job(tmp_path, mocks):
    write_mock(mocks / "srun", MOCK_SRUN)
    write_mock(mocks / "scancel", '[[ $* == "--signal=TERM 7" ]] && kill -TERM "$(<pid)"')
    # A requeue also sends SIGTERM to any task that still runs.
    write_mock(mocks / "scontrol", 'echo "$*" >>events; kill -TERM "$(<pid)" 2>&-; true')
    write_mock(mocks / "pguide", "")

    def start_job(command, **variables):
        env = {"PATH": mocks, "SLURM_JOB_ID": "7", "PGUIDE": "pguide", "STATUS_AFTER_SAVE": "143"}
        arguments = [ROOT / "launch/slurm.sh", command, "--flag"]
        job = subprocess.Popen(arguments, env=env | variables, cwd=tmp_path)
        wait_until(lambda: (tmp_path / "pid").exists() or job.poll() is not None)
        return job

    return start_job


def wait_until(is_done, timeout=30):
    deadline = time.monotonic() + timeout
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("variables", "expected_status", "expected_events"),
    [
        ({}, 143, ["saved", "requeue 7"]),
        ({"SLURM_RESTART_COUNT": "30"}, 143, ["saved"]),
        ({"STATUS_AFTER_SAVE": "0"}, 0, ["saved"]),
    ],
    ids=["requeued", "restarts exhausted", "finished meanwhile"],
)
def test_slurm_requeues_only_after_the_save(
    start_slurm_job, tmp_path, variables, expected_status, expected_events
):
    job = start_slurm_job("train", **variables)
    job.send_signal(signal.SIGUSR1)
    assert (job.wait(timeout=30), read_lines(tmp_path / "events")) == (
        expected_status,
        expected_events,
    )
    srun_arguments = (tmp_path / "arguments").read_text().split()
    assert (srun_arguments[0], srun_arguments[-4:]) == (
        "cuda,cpu",
        ["pguide", "train", "--flag", "--distributed"],
    )


def test_slurm_requeues_and_waits_where_scancel_fails(start_slurm_job, mocks, tmp_path):
    write_mock(mocks / "scancel", "exit 1")
    job = start_slurm_job("train")
    job.send_signal(signal.SIGUSR1)
    assert (job.wait(timeout=30), read_lines(tmp_path / "events")) == (143, ["requeue 7", "saved"])


def test_slurm_requeues_at_the_time_limit_if_the_tasks_still_run(start_slurm_job, mocks, tmp_path):
    write_mock(mocks / "scancel", 'kill -TERM "$PPID"')
    job = start_slurm_job("train")
    job.send_signal(signal.SIGUSR1)
    assert (job.wait(timeout=30), read_lines(tmp_path / "events")) == (143, ["requeue 7", "saved"])


def test_a_cancelled_slurm_job_waits_for_the_save(start_slurm_job, tmp_path):
    job = start_slurm_job("train")
    job.terminate()
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
    assert (job.wait(timeout=30), read_lines(tmp_path / "events")) == (143, ["saved"])


def test_slurm_does_not_stop_a_command_that_cannot_resume(start_slurm_job, tmp_path):
    job = start_slurm_job("sample")
    job.send_signal(signal.SIGUSR1)
    (tmp_path / "finish").touch()
    assert (job.wait(timeout=30), read_lines(tmp_path / "events")) == (3, [])


def test_slurm_requeues_training_that_is_configured_by_a_flagfile(start_slurm_job, tmp_path):
    job = start_slurm_job("--flagfile=train.flags")
    job.send_signal(signal.SIGUSR1)
    job.wait(timeout=30)
    assert read_lines(tmp_path / "events") == ["saved", "requeue 7"]
