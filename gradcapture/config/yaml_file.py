"""Reads a user's YAML file of settings."""

import os
from pathlib import Path
from typing import Any

import yaml

from gradcapture.config.checking import by_key, keys_of, unknown_key
from gradcapture.config.sources import plain
from gradcapture.config.values import convert
from gradcapture.errors import ConfigError


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text for the schema to interpret. YAML's own guesses make 70 of `1:10` and 0.1 of `0.10`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise ConfigError(f"line {key.start_mark.line + 1}: {key.value} is set twice.")
        return super().construct_mapping(node, deep)


def settings_in_file(schema: type, name: str) -> dict[str, Any]:
    """The file's settings by dotted key, each checked by itself. Whether they fit together depends on the rest."""
    path, keys = Path(os.path.expanduser(name)), keys_of(schema)
    try:
        settings = by_key(read_yaml(path))
        for key in settings.keys() - keys.keys():
            raise unknown_key(key, keys)
        return {key: convert(key, value, keys[key]) for key, value in settings.items()}
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _advice(error: yaml.MarkedYAMLError, path: Path) -> str:
    problem = f"{error.context} {error.problem}"
    if "alias" in problem:
        return ' A pattern that starts with * needs quotes, as in wrt: ["*.weight"].'
    if "'\\t'" in problem:
        return " Indent with spaces, not tabs."
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line:
            return f" Line {number} has a no-break space, as text from a web page may; type a plain one."
    return ""


def read_yaml(path: Path) -> dict[Any, Any]:
    """The settings in the file, unchecked."""
    try:
        settings = yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        raise ConfigError(f"cannot read this file of settings: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ConfigError(f"{line}not valid YAML: {error.problem}.{_advice(error, path)}") from None
    except yaml.YAMLError:
        raise ConfigError("this is not a text file in UTF-8 or UTF-16. Save it as UTF-8.") from None
    if not isinstance(settings, dict | None):
        raise ConfigError("this file must hold lines of the form `key: value`.")
    return plain(settings) if "${" in repr(settings) else settings or {}
