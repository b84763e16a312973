"""Whose files may be loaded as code. Hashes catch damage; only ownership keeps out another user."""

from __future__ import annotations

import grp
import os
import pwd
import stat

from autotune.manifests.errors import StoreError


class Untrusted(StoreError):
    """Somebody else could have written this."""


def require_trusted(status: os.stat_result, what: str) -> None:
    """Pass if the user or root owns it and nobody else can write it, or if `AUTOTUNE_TRUST` says so."""
    ours = status.st_uid in (0, os.geteuid())
    shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _private(status.st_gid))
    if ours and not shared:
        return
    owner, group = _user(status.st_uid), _group(status.st_gid)
    named = set(os.environ.get("AUTOTUNE_TRUST", "").replace(",", " ").split())
    if named & {owner, group, str(status.st_uid), str(status.st_gid)}:
        return
    if ours:
        raise Untrusted(
            f"{what} is not trusted, because other users can write it. "
            f"Run `chmod -R go-w` on the store, or set AUTOTUNE_TRUST={group}"
        )
    raise Untrusted(
        f"{what} is not trusted, because it belongs to {owner}. To load it, set AUTOTUNE_TRUST={owner}"
    )


def _private(gid: int) -> bool:
    """Many systems give each user a group of their own, and a umask that lets it write."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return (user.pw_gid, user.pw_name) == (gid, group.gr_name) and set(group.gr_mem) <= {user.pw_name}


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _group(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
