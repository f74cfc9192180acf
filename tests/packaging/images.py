"""Builds the project's Dockerfile and runs commands in the image, on the host's network."""

import contextlib
import json
import shutil
import uuid

from tests.packaging.base_image import create_base_filesystem
from tests.packaging.commands import PROJECT_ROOT, run_command

BASE_IMAGE = "docker.io/library/python:3.15-slim"
CA_BUNDLE_PATH = "/etc/ssl/certs/ca-certificates.crt"
# A chroot shares the host's /dev, and Buildah ignores mounts below it. A container has an empty /dev/shm.
_PRIVATE_SHM_LAUNCHER = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh")


def build_image(engine, directory):
    """Return a context manager for the built image. `engine` is docker, podman or buildah."""
    return contextlib.closing(BuildahImage(directory) if engine == "buildah" else EngineImage(engine))


def _format_env_options(env):
    return [f"--env={name}={value}" for name, value in (env or {}).items()]


class EngineImage:
    """Built by Docker or Podman on the real base image. `config` is the image's, in Docker's format."""

    def __init__(self, engine):
        self._engine = engine
        self._tag = f"shf-test:{uuid.uuid4().hex}"
        # Podman's default format, OCI, has no health check.
        self._run_engine("build", "--tag", self._tag, ".", env={"BUILDAH_FORMAT": "docker"})
        (details,) = json.loads(self._run_engine("image", "inspect", self._tag))
        self.config = details["Config"]
        if "Healthcheck" in details:  # Podman reports it beside the config
            self.config["Healthcheck"] = details["Healthcheck"]

    def run(self, *arguments, env=None, entrypoint=None, expect=0):
        __tracebackhide__ = True
        options = ["--rm", "--network=host", "--read-only", "--cap-drop=ALL", *_format_env_options(env)]
        if entrypoint:
            options.append(f"--entrypoint={entrypoint}")
        return self._run_engine("run", *options, self._tag, *arguments, expect=expect)

    def close(self):
        self._run_engine("rmi", self._tag)

    def _run_engine(self, *arguments, **options):
        return run_command(self._engine, *arguments, cwd=PROJECT_ROOT, **options)


class BuildahImage:
    """Built in a chroot on a substitute base image, so it needs no engine and no image registry.

    The image store is in `directory`, where the substitute cannot shadow the user's real base image.
    """

    def __init__(self, directory):
        self._directory = directory
        self._commit_base_image()
        self._run_buildah("build", "--pull-never", "--tag", "shf", PROJECT_ROOT)
        self.config = json.loads(self._run_buildah("inspect", "--type=image", "shf"))["Docker"]["config"]
        self._run_buildah("from", "--pull-never", "--name=shf", "shf")

    def run(self, *arguments, env=None, entrypoint=None, expect=0):
        __tracebackhide__ = True
        # `buildah run` applies the image's user, environment and working directory, but not its entrypoint.
        command = [entrypoint] if entrypoint else self.config["Entrypoint"]
        return self._run_buildah(
            "run", *_format_env_options(env), "shf", "--", *command, *arguments, expect=expect
        )

    def close(self):
        shutil.rmtree(self._directory)

    def _commit_base_image(self):
        self._run_buildah("from", "--name=base", "scratch")
        root = self._run_buildah("mount", "base").strip()
        create_base_filesystem(root, CA_BUNDLE_PATH)
        env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "SSL_CERT_FILE": CA_BUNDLE_PATH}
        self._run_buildah("config", *_format_env_options(env), "base")
        self._run_buildah("run", "base", "--", "python3", "-m", "ensurepip", "--default-pip")
        self._run_buildah("commit", "--rm", "base", BASE_IMAGE)

    def _run_buildah(self, *arguments, expect=0):
        __tracebackhide__ = True
        return run_command(
            *_PRIVATE_SHM_LAUNCHER,
            "buildah",
            f"--root={self._directory}/storage",
            f"--runroot={self._directory}/state",
            "--storage-driver=vfs",
            *arguments,
            cwd=self._directory,
            env={"BUILDAH_ISOLATION": "chroot", "BUILDAH_FORMAT": "docker"},
            expect=expect,
        )
