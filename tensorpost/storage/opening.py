"""From a path or a URL to the kind of `Folder` that serves it."""

from __future__ import annotations

from collections.abc import Mapping

from tensorpost.errors import UsageError
from tensorpost.options import DEFAULT_TIMEOUT
from tensorpost.storage.folders import Folder, Location, as_text, is_url, split_location
from tensorpost.storage.local_folder import LocalFolder


def open_folder(
    location: Location,
    storage_options: Mapping[str, object] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Folder:
    """Open a folder. A remote one retries temporary faults for `timeout` seconds."""
    text = as_text(location)
    if not isinstance(storage_options, Mapping | None):
        raise UsageError("storage_options must be a dict of the file system's options")
    if is_url(text):
        from tensorpost.storage.remote_folder import RemoteFolder

        return RemoteFolder(text, storage_options or {}, timeout)
    return LocalFolder(text)


def open_parent(
    location: Location, storage_options: Mapping[str, object] | None = None
) -> tuple[Folder, str]:
    """Return the folder and the name to write to. A symbolic link is followed, so that it stays."""
    parent, name = split_location(location)
    folder = open_folder(parent, storage_options)
    target = folder.link_target(name)
    return (folder, name) if target is None else open_parent(target)
