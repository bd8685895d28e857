"""Named choices that several packages validate."""

from collections.abc import Collection

from lungbook.errors import make_unknown_name_error

PROFILES = ("smoke", "quick", "paper")
BOOLEAN_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def check_choice(kind: str, name: str, choices: Collection[str]) -> str:
    """Raise `InputError` unless a name is valid.

    Args:
        kind: What is being named, such as "profile".
        name: The value to check.
        choices: The valid names.

    Returns:
        `name`.
    """
    if name not in choices:
        raise make_unknown_name_error(kind, name, choices)
    return name
