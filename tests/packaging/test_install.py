"""shf works when installed outside its checkout, with only the dependencies that it declares."""

import shutil
import sys

import pytest

from tests.harness.runner import format_hocon
from tests.packaging.commands import PROJECT_ROOT, run_command

pytestmark = pytest.mark.slow

PACKAGE_FILE_SUFFIXES = {".py", ".lua", ".html", ".css", ".js", ".svg"}


def build_wheel(directory):
    # uv builds the wheel from the source distribution, so this also tests that one.
    run_command("uv", "build", "--out-dir", directory, PROJECT_ROOT, cwd=directory.parent)
    (wheel_path,) = directory.glob("*.whl")
    return wheel_path


def create_git_repository(directory):
    """Create a repository with the working tree's files, committed or not, and return its URL."""
    listing = run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=PROJECT_ROOT
    )
    for name in listing.split("\0"):
        if (PROJECT_ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT_ROOT / name, directory / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run_command(*git, *command, cwd=directory)
    return f"git+{directory.as_uri()}"


def list_package_files(directory):
    """Return the relative paths of the modules, the Lua scripts and the admin page's files."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if path.suffix in PACKAGE_FILE_SUFFIXES}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("build_package", [build_wheel, create_git_repository])
def test_installed_package_has_data_files_and_forwards_message(build_package, tmp_path, nats, endpoint):
    run_command("uv", "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run_command("uv", "pip", "install", "--python", "venv", build_package(tmp_path / "package"), cwd=tmp_path)
    (installed_directory,) = tmp_path.glob("venv/lib/python*/site-packages/shf")
    assert list_package_files(installed_directory) == list_package_files(PROJECT_ROOT / "src/shf")
    subject = nats.create_subject()
    nats.publish(subject, b"hello")
    config = nats.build_config() | {"subscriptions": [{"subject": subject, "endpoint": endpoint.url}]}

    run_command(
        tmp_path / "venv/bin/shf",
        "--drain",
        cwd=tmp_path,
        env={"CONFIG": f"forwarder {format_hocon(config)}"},
    )

    assert endpoint.delivered == [b"hello"]
