"""A folder that fails every use at once, as a remote tier in an outage does after its retries."""


def make_unreachable(folder):
    if folder.exists():
        folder.rename(_aside(folder))
    folder.symlink_to(folder)


def make_reachable(folder):
    folder.unlink()
    if _aside(folder).exists():
        _aside(folder).rename(folder)


def _aside(folder):
    return folder.with_name(f"{folder.name}-aside")
