"""Finds the definitions of installed message types, so that a bag is readable without them."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ament_index_python.packages import PackageNotFoundError, get_package_share_directory

from carla_sync.bags.storage import TopicMetadata

_RULE = "=" * 80
# Built-in types start with a small letter.
_MSG_FIELD = re.compile(r"^\s*(?:(\w+)/(?:msg/)?)?([A-Z]\w*)\S*\s+\w", re.MULTILINE)
_IDL_INCLUDE = re.compile(r'^\s*#include\s+["<](\S+)\.idl[">]', re.MULTILINE)


def with_installed_definition(channel: TopicMetadata) -> TopicMetadata:
    """Returns the channel with its type's definition, laid out as rosbag2 does. It is unchanged if
    the type has no file, as an action's feedback has none."""
    with suppress(OSError, PackageNotFoundError):
        (_, own), *used = _texts(channel.type, "msg", _msg_fields).items()
        parts = [own, *(f"MSG: {name.replace('/msg/', '/')}\n{text}" for name, text in used)]
        return channel._replace(definition=f"\n{_RULE}\n".join(parts), definition_format="ros2msg")
    with suppress(OSError, PackageNotFoundError):
        texts = _texts(channel.type, "idl", lambda _, text: iter(_IDL_INCLUDE.findall(text)))
        parts = [f"{_RULE}\nIDL: {name}\n{text}" for name, text in texts.items()]
        return channel._replace(definition="\n".join(parts), definition_format="ros2idl")
    return channel


def _texts(
    type_name: str, suffix: str, used_by: Callable[[str, str], Iterator[str]]
) -> dict[str, str]:
    """Returns the text of a type's definition file, followed by those of all the types that it
    uses."""
    texts: dict[str, str] = {}
    wanted = [type_name]
    while wanted:
        if (name := wanted.pop(0)) not in texts:
            package, _, rest = name.partition("/")
            path = Path(get_package_share_directory(package), f"{rest}.{suffix}")
            texts[name] = path.read_text(encoding="utf-8", errors="replace")
            wanted += used_by(package, texts[name])
    return texts


def _msg_fields(own_package: str, text: str) -> Iterator[str]:
    return (f"{package or own_package}/msg/{name}" for package, name in _MSG_FIELD.findall(text))
