"""How a one-off task is told from the tasks of the app that it runs for."""

# The owner of one-off tasks, and the last part of the app name that they run under.
ONE_OFF = "one-off"


def app_behind(name: str) -> str:
    """The app that tasks under this name belong to."""
    while name.endswith(f".{ONE_OFF}"):
        name = name.removesuffix(f".{ONE_OFF}")
    return name
