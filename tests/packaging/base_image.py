"""The files of a substitute for the `python` base image: a minimal Debian, and this interpreter."""

import platform
import shutil
import ssl
import sys
from pathlib import Path

from tests.packaging.commands import run_command

# Buildah's vfs driver copies every file for each layer and container.
_UNUSED_DIRECTORIES = ("usr/share/doc", "usr/share/locale", "usr/share/man", "var/cache/apt", "var/lib/apt")


def create_base_filesystem(root, ca_bundle_path):
    """Install the host's release, Python and CA certificates in the directory `root`. Requires root."""
    prefix = Path(sys.base_prefix).resolve()
    assert prefix != Path("/usr"), "cannot copy a Python whose prefix is /usr: use `uv python install`"
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    # --foreign only unpacks the packages. Configuring them is slow, and the image does not need it.
    run_command("debootstrap", "--foreign", "--variant=minbase", release, root, _get_apt_mirror(), cwd=root)
    # Inside a container, debootstrap leaves a link to /proc, which would loop in the image.
    if (proc_path := Path(root, "proc")).is_symlink():
        proc_path.unlink()
    for name in _UNUSED_DIRECTORIES:
        shutil.rmtree(f"{root}/{name}")
    shutil.copytree(
        prefix,
        f"{root}/usr/local",
        symlinks=True,
        ignore=shutil.ignore_patterns("site-packages"),
        dirs_exist_ok=True,
    )
    # The build downloads packages as the host does, possibly through a proxy with a private CA.
    bundle_copy = Path(f"{root}{ca_bundle_path}")
    bundle_copy.parent.mkdir(parents=True)
    shutil.copy(ssl.get_default_verify_paths().cafile or ca_bundle_path, bundle_copy)


def _get_apt_mirror():
    run_command("apt-get", "update", cwd="/")
    quoted_url = run_command("apt-get", "download", "--print-uris", "base-files", cwd="/").split()[0]
    return quoted_url.strip("'").partition("/pool/")[0]
